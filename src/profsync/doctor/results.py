"""What the doctor reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from profsync.errors import Problem


@dataclass(frozen=True)
class Diagnosis:
    """An `error` is a reason for a missing or wrong trace viewer; a `warning` may become one."""

    code: str
    message: str
    fix: str
    severity: Literal["error", "warning"] = "error"

    @classmethod
    def of(cls, problem: Problem) -> Diagnosis:
        return cls(problem.code.value, problem.message, problem.fix)


@dataclass(frozen=True)
class DoctorResult:
    """`passed` says what was checked and found well."""

    passed: tuple[str, ...]
    findings: tuple[Diagnosis, ...]
    error: Problem | None
