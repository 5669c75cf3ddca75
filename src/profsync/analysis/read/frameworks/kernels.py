"""What the names of device work, and of the host's calls around it, mean: CUDA's, ROCm's, NCCL's and XLA's."""

from __future__ import annotations

import re
from enum import IntEnum, auto
from functools import lru_cache

from profsync.trace.model import Activity, Name


class Purpose(IntEnum):
    """What an event is for. On a device, whatever is for none of these computes."""

    OTHER = 0
    COLLECTIVE = auto()  # Ranks exchange data, and wait for each other to do so.
    COPY = auto()
    CONTAINER = auto()  # XLA's loops and calls, which only hold other ops.
    LAUNCH = auto()
    SYNC = auto()  # A call that can block until the device has caught up.
    INPUT = auto()  # The loop fetches its next batch.


_COLLECTIVE_KERNEL = re.compile(
    r"(nccl|rccl|msccl|hccl|oneccl|nvshmem)\w*kernel|cross_device_reduce|deep_ep::|quickreduce"
    r"|::(internode|intranode)(_ll)?::\w*(dispatch|combine)"
    r"|(?<![a-z])all[_-]?(reduce|gather)|reduce[_-]?scatter|all[_-]?(to|2)[_-]?all|collective-(permute|broadcast)"
    r"|async-collective",
    re.IGNORECASE,
)
_COPY = re.compile(r"Mem(cpy|set)|MEM(CPY|SET)|(copy-(start|done)|infeed|outfeed)(\.\d+)?$")
_XLA_PEER = re.compile(r"(send|recv)(-done)?(\.\d+)?$")
_XLA_CONTAINER = re.compile(r"(while|conditional|call)(\.\d+)?$")
_LAUNCH = re.compile(r"(cuda|cu|hip)\w*(Launch(Cooperative)?Kernel|GraphLaunch)")
_SYNC = re.compile(r"(cuda|cu|hip)((Device|Stream|Event|Ctx|Thread)Synchronize|Memcpy)")
# On a GPU, `nccl:all_reduce` is only the launch of a kernel, but these backends do the work inside their span.
_HOST_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):[a-z_]+$")
_INPUT = re.compile(
    r"enumerate\(DataLoader\)|enumerate\(DataPipe\)|(.*:)?IteratorGetNext(AsOptional|Sync)?(Op::DoCompute)?$"
    r"|(.*:)?MultiDeviceIteratorGetNextFromShard$"
    r"|(?i:\W*(data[ _-]?load(er|ing)?|(load|get|next|fetch|read)[ _-]?(next[ _-]?)?(batch|data))\W*$)"
    r"|.*\.(train|val)_dataloader_next$"
)

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
_MANGLED_LENGTH = re.compile(r"L[a-z]n?\d+E|[ST]\d*_|DF16b?|(\d{1,3})(?=[A-Za-z_])")
_TENSILE = re.compile(r"(Cijk_[A-Za-z]+_[A-Za-z]+_[A-Z0-9]+)_\w*?(MT\d+x\d+x\d+)")  # rocBLAS: layout, types and tile.
_WRAPPER = re.compile(r"Kernel2?|(device_)?kernel|kentry")
_TELLING = re.compile(r"\w*(Functor\w*|_functor|Ops|_op|_kernel_(cuda|impl)|_kernel)|launch_\w+|Tensor(?!Assign)\w+Op")
_UNTELLING = re.compile(r"[AB]?UnaryFunctor|Binary\w*Functor|gpu_\w*kernel\w*|\w*elementwise_kernel")


def device_purpose(name: Name) -> Purpose:
    if name.activity in (Activity.COPY, Activity.MEMSET) or _COPY.match(name.shown):
        return Purpose.COPY
    if _XLA_CONTAINER.match(name.shown):
        return Purpose.CONTAINER
    if name.shown.startswith("triton_"):  # torch.compile names a kernel after the ops around it too.
        return Purpose.OTHER
    # A kernel's parameters, and an XLA op's operands, can name a collective that it is no part of.
    own = f"{name.shown.replace('(anonymous namespace)', '').partition('(')[0]} {name.stats.get('hlo_category', '')!s}"
    return Purpose.COLLECTIVE if _COLLECTIVE_KERNEL.search(own) or _XLA_PEER.match(name.shown) else Purpose.OTHER


_ON_HOST = re.compile(
    "|".join(
        f"(?P<{purpose.name}>{pattern.pattern})"
        for purpose, pattern in (
            (Purpose.LAUNCH, _LAUNCH),
            (Purpose.SYNC, _SYNC),
            (Purpose.COLLECTIVE, _HOST_COLLECTIVE),
            (Purpose.INPUT, _INPUT),
        )
    )
)


def host_purpose(text: str) -> Purpose:
    match = _ON_HOST.match(text)
    return Purpose[match.lastgroup] if match and match.lastgroup else Purpose.OTHER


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
