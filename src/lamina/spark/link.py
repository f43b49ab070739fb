"""Messages from a running task to the driver, for which Spark has no channel of its own."""

import contextlib
import http.client
import secrets
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

TIMEOUT_SECONDS = 60
SLOW_SECONDS = 1
PATIENCE = 9
"""After a slow failure, such messages pause for so many times as long as it took."""


@dataclass
class Link:
    """The task's end. A message that fails is lost, and training and later messages go on."""

    host: str
    port: int
    token: str
    failure: str | None = None
    """The latest."""
    _paused_until: dict[bool, float] = field(default_factory=dict)
    """For checkpoints, and for all other messages."""

    def send(self, kind: str, body: bytes) -> None:
        began, is_checkpoint = time.monotonic(), kind == "checkpoint"
        if began < self._paused_until.get(is_checkpoint, began):
            return
        try:
            self._post(kind, body)
            self._paused_until.clear()
        except (OSError, http.client.HTTPException) as error:
            self.failure = f"{self.host}:{self.port}: {error}"
            # Behind a firewall that drops packets, training would otherwise do little but wait.
            if (wasted := time.monotonic() - began) > SLOW_SECONDS:
                self._paused_until[is_checkpoint] = time.monotonic() + PATIENCE * wasted

    def _post(self, kind: str, body: bytes) -> None:
        connection = http.client.HTTPConnection(self.host, self.port, TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request("POST", f"/{kind}", body, {"Authorization": self.token})
            if (response := connection.getresponse()).status != HTTPStatus.NO_CONTENT:
                raise http.client.HTTPException(response.reason)


@contextlib.contextmanager
def listening(host: str, bound: str, receive: Callable[[str, bytes], None]) -> Iterator[Link]:
    """Call `receive(kind, body)` for one message at a time, from holders of the link alone.

    The server is `bound` to one address, and tasks know it as `host`.
    """
    token, lock = secrets.token_hex(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        timeout = TIMEOUT_SECONDS

        def do_POST(self) -> None:
            offered = self.headers.get("Authorization", "").encode()
            if not secrets.compare_digest(offered, token.encode()):
                return self.send_error(HTTPStatus.FORBIDDEN)
            body = self.rfile.read(length := int(self.headers["Content-Length"]))
            if len(body) == length:  # or else the sender died midway
                with lock:
                    receive(self.path[1:], body)
                self.send_response(HTTPStatus.NO_CONTENT)
                self.end_headers()
            return None

        def log_message(self, *_: object) -> None:
            """The driver's terminal is for progress."""

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in bound else socket.AF_INET
        daemon_threads = True

    with Server((bound, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield Link(host, server.server_address[1], token)
        finally:
            server.shutdown()
