"""One line makes an ASGI server profilable.

    app.add_middleware(profsync.asgi.Middleware, listen="127.0.0.1:8520")

This package runs inside the user's server, on the standard library alone. `listener.py` answers `profsync capture`,
and `window.py` records.
"""

from __future__ import annotations

import logging
import os
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from profsync.asgi.listener import Listener
    from profsync.asgi.requests import App, Receive, Scope, Send

__all__ = ["Middleware"]

log = logging.getLogger(__name__)

_CHECK_EVERY_S = 2.0


class Middleware:
    """Lets `profsync capture --host http://LISTEN` record this process.

    Beyond loopback it needs a `token`, which defaults to PROFSYNC_API_KEY. `framework` is "pytorch", "tensorflow",
    "jax" or "none", and defaults to the one that the program uses. Trouble is logged, and never raised.
    """

    def __init__(
        self, app: App, listen: str = "127.0.0.1:8520", *, token: str | None = None, framework: str | None = None
    ) -> None:
        self.app = app
        self._settings = listen, token or os.environ.get("PROFSYNC_API_KEY"), framework
        self._listener: Listener | None = None
        self._next_check = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if time.monotonic() >= self._next_check:
            self._listen()
        follower = self._listener and self._listener.recorder.follower
        if follower and scope["type"] == "http":
            await follower.follow(self.app, scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _listen(self) -> None:
        """Calls drive this, so that it follows a server's forks, and a port that comes free is taken with no timer."""
        self._next_check = time.monotonic() + _CHECK_EVERY_S
        try:
            from profsync.asgi.listener import listener_for

            self._listener = listener_for(*self._settings)
        except Exception as error:
            self._next_check = float("inf")
            log.warning("profsync cannot capture from this server: %s", error)
