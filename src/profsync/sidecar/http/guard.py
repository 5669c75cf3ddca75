"""Who may use /v1: the token, and the checks that keep other origins' pages out."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import logging
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from profsync import limits
from profsync.errors import Code, Problem
from profsync.sidecar.config import Config
from profsync.sidecar.http.problems import problem_response
from profsync.units import format_size
from profsync.web.page import REPORT_POLICY

log = logging.getLogger(__name__)

# No one can register a name like these, so a page cannot have rebound it to this machine.
_PRIVATE_ENDINGS = (".localhost", ".local", ".svc", ".internal")
_HEADERS = {
    "Content-Security-Policy": REPORT_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Token:
    """The file is read at each use, so a rotated Secret takes effect at once."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._missing = False

    def current(self) -> bytes:
        token = (self._config.token or "").encode()
        if self._config.token_file:
            token = b""
            with suppress(OSError), self._config.token_file.open("rb") as file:
                token = file.read(limits.REQUEST_BODY_BYTES).removeprefix(b"\xef\xbb\xbf")
        token = token.strip()
        if not token and not self._missing:
            cause = f"{self._config.token_file} is missing or empty" if self._config.token_file else "no token is set"
            log.warning(
                "every /v1 route answers 401, because %s; set --token-file or --no-auth. Shipping goes on", cause
            )
        self._missing = not token
        return token

    def accepts(self, authorization: str) -> bool:
        scheme, _, given = authorization.encode("latin-1").partition(b" ")
        token = self.current()
        # Digests, so that not even the length shows in the timing.
        same = hmac.compare_digest(hashlib.sha256(given.strip()).digest(), hashlib.sha256(token).digest())
        return same and bool(token) and scheme.lower() == b"bearer"


class Guard:
    def __init__(self, app: ASGIApp, config: Config, token: Token) -> None:
        self._app = app
        self._config = config
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        app = self._app
        if scope["type"] == "http" and scope["path"].startswith("/v1"):
            refusal = self._refusal(scope["method"], Headers(scope=scope))
            body = None if refusal else await _read_body(receive)
            if body is None:
                limit = format_size(limits.REQUEST_BODY_BYTES)
                too_long = Problem(Code.LIMIT_EXCEEDED, f"the body is longer than the limit of {limit}", "send less")
                app = problem_response(*(refusal or (too_long, 413)))
            else:
                receive = _replaying(body, receive)
        await app(scope, receive, send_with_headers)

    def _refusal(self, method: str, headers: Headers) -> tuple[Problem, int] | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if self._config.needs_token:
            if not self._token.accepts(headers.get("authorization", "")):
                fix = "send `Authorization: Bearer TOKEN`, or set PROFSYNC_TOKEN for the command"
                return Problem(Code.UNAUTHORIZED, "the token is missing or wrong, or the sidecar has none", fix), 401
        elif not self._is_known(_hostname(host)):
            fix = "use the sidecar's address, or start it with --allow-host NAME"
            return Problem(Code.FORBIDDEN, "without a token, the sidecar does not answer to this host name", fix), 403
        elsewhere = origin.partition("://")[2] not in (host, *self._config.allowed_hosts) if origin else False
        if elsewhere or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            fix = "use the sidecar's own page; behind a proxy that changes the Host header, set --allow-host NAME"
            return Problem(Code.FORBIDDEN, "the request came from a page of another origin", fix), 403
        has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
        kind = headers.get("content-type", "" if has_body else "application/json")
        if method == "POST" and kind.partition(";")[0].strip().lower() != "application/json":
            return Problem(Code.USAGE, "the body must be JSON", "add -H 'Content-Type: application/json'"), 415
        return None

    def _is_known(self, name: str) -> bool:
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        if name == "localhost" or name in map(_hostname, self._config.allowed_hosts):
            return True
        return not self._config.listen.is_loopback and ("." not in name or name.endswith(_PRIVATE_ENDINGS))


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return "not.valid"


async def _read_body(receive: Receive) -> bytes | None:
    """Return None past the limit, or if the caller has gone: what came by then is not its request."""
    body, more = bytearray(), True
    while more:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > limits.REQUEST_BODY_BYTES or message["type"] == "http.disconnect":
            return None
        more = message.get("more_body", False)
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay
