"""The sidecar's settings, checked once at start. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from profsync.sidecar.trigger import TriggerSettings
from profsync.workers.address import Address, Tls


@dataclass(frozen=True, kw_only=True)
class Config:
    spool: str
    worker_spool: str | None
    logdir: str
    worker: Address
    worker_tls: Tls | None
    metrics_url: str
    pod: str | None
    in_kubernetes: bool

    listen: Address
    token: str | None
    token_file: Path | None
    no_auth: bool
    allowed_hosts: tuple[str, ...]
    tls_cert: Path | None
    tls_key: Path | None
    tensorboard_url: str | None

    remove_shipped: bool
    chrome_trace: bool
    spool_cap: int | None
    scan_every: float
    child_memory: int
    max_json_bytes: int

    max_duration: float
    max_growth: int | None
    cooldown: float
    grace: float
    trigger: TriggerSettings | None
    notify_url: str | None = field(default=None, repr=False)

    @property
    def needs_token(self) -> bool:
        """On loopback only if one was set up; elsewhere always, even while there is none to compare with."""
        return not self.no_auth and bool(self.token or self.token_file or not self.listen.is_loopback)
