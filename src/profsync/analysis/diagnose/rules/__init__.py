"""A file for each cause. Each has a `RULE`, and is found by being here."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from profsync.analysis.diagnose.rule import Rule


@cache
def all_rules() -> tuple[Rule, ...]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return tuple(module.RULE for module in modules)
