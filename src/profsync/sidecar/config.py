"""The sidecar's settings, checked once at start. Times are in seconds."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from profsync.capturing.request import read_api_key
from profsync.errors import CaptureError, Code, UsageError
from profsync.limits import MIB
from profsync.sidecar.trigger_rules import TriggerSettings
from profsync.workers.address import Address, Tls
from profsync.workers.base import Endpoint

_REPLY_BYTES = 16 * MIB  # An old server may reply with its trace, asked or not.


@dataclass(frozen=True, kw_only=True)
class Config:
    spool: str
    worker_spool: str | None
    logdir: str
    worker: Address
    worker_tls: Tls | None
    api_key_file: Path | None
    worker_memory_limit: int | None
    metrics_url: str | None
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
    max_pause: float | None
    cooldown: float
    grace: float
    trigger: TriggerSettings | None
    notify_url: str | None = field(default=None, repr=False)

    @property
    def needs_token(self) -> bool:
        """On loopback only if one was set up; elsewhere always, even while there is none to compare with."""
        return not self.no_auth and bool(self.token or self.token_file or not self.listen.is_loopback)

    def endpoint(self) -> Endpoint:
        """The worker is to write to the spool, so that no trace has to fit in the sidecar's memory."""
        try:
            if self.worker_tls:
                self.worker_tls.read()
            key = read_api_key(self.api_key_file)
        except UsageError as error:  # The sidecar's own files are at fault, and not its caller.
            message = f"the sidecar on {self.pod or os.uname().nodename}: {error.message}"
            raise CaptureError(Code.TLS_FAILED, message, error.fix) from error
        return Endpoint(
            address=self.worker,
            name=str(self.worker),
            tls=self.worker_tls,
            key=key,
            spool=Path(self.spool).absolute(),
            worker_spool=self.worker_spool or os.path.abspath(self.spool),
            inline=False,
            max_reply_bytes=_REPLY_BYTES,
        )
