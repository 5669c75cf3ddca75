"""Readable names for GPU kernels, whose own are C++ signatures, mangled or not."""

from __future__ import annotations

import re
from functools import lru_cache

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
_MANGLED_LENGTH = re.compile(r"L[a-z]n?\d+E|[ST]\d*_|DF16b?|(\d{1,3})(?=[A-Za-z_])")
_TENSILE = re.compile(r"(Cijk_[A-Za-z]+_[A-Za-z]+_[A-Z0-9]+)_\w*?(MT\d+x\d+x\d+)")  # rocBLAS: layout, types and tile.
_WRAPPER = re.compile(r"Kernel2?|(device_)?kernel|kentry")
_TELLING = re.compile(r"\w*(Functor\w*|_functor|Ops|_op|_kernel_(cuda|impl)|_kernel)|launch_\w+|Tensor(?!Assign)\w+Op")
_UNTELLING = re.compile(r"[AB]?UnaryFunctor|Binary\w*Functor|gpu_\w*kernel\w*|\w*elementwise_kernel")


@lru_cache(1024)
def short_name(kernel: str) -> str:
    """Return the function and what it is specialised for, such as `reduce_kernel<sum_functor>`. Other names stay."""
    if match := _TENSILE.match(kernel):
        return f"{match[1]}_{match[2]}"
    if kernel.startswith("_Z"):
        function, inner = _mangled(kernel)
    elif kernel.startswith(("void ", "std::enable_if")) or re.match(r"[\w:]+(<.*>)?\(.*[*,].*\)$", kernel):
        function, inner = _spelt(kernel.replace("(anonymous namespace)::", ""))
    else:
        return kernel
    if inner and _WRAPPER.fullmatch(function):
        return inner[0]
    telling = [each for each in inner if _TELLING.fullmatch(each) and not _UNTELLING.fullmatch(each)]
    return f"{function}<{telling[0]}>" if telling else function or kernel


def _spelt(kernel: str) -> tuple[str, list[str]]:
    """Return a C++ function's own name, and the names among its template's arguments, without their namespaces."""
    depth, function, inner = 0, "", list[str]()
    for token in re.findall(r"[<>(]|[A-Za-z_]\w*(?:::)?", kernel):
        if token == "(" and not depth:
            break
        depth += (token == "<") - (token == ">")
        if _IDENTIFIER.fullmatch(token):
            function, inner = (function, [*inner, token]) if depth else (token, [])
    return function, inner


def _mangled(kernel: str) -> tuple[str, list[str]]:
    """The same for a mangled name, in which each name follows its length, and the function's own ends the first run."""
    names, own, place, nested = list[str](), 0, 0, True
    while match := _MANGLED_LENGTH.search(kernel, place):
        nested &= bool(match[1]) and (not names or kernel[place : match.start()] in ("", "L"))
        own += nested
        place = match.end() + int(match[1] or 0)
        names += [kernel[match.end() : place]] if match[1] else []
    return (names[own - 1], names[own:]) if own else ("", [])
