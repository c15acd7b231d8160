"""`--web`: the report of a run that is under way. It has one route, and nothing on it changes the run."""

from __future__ import annotations

import contextlib
import hmac
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, urlsplit

from gradwire.core.errors import GradwireError
from gradwire.core.records import Snapshot
from gradwire.core.settings.address import Address, names_loopback
from gradwire.monitor.page import render_page

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 3
MAX_CONNECTIONS = 32  # each takes a thread, and a file that the run may need
_DRAWING_SHARE = 0.015  # of one core; plots take a second or two, so they are redrawn less often than the tables


class WebView(socketserver.ThreadingTCPServer):
    """Making one binds the port, and `show` starts answering."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN
    allow_reuse_address = not hasattr(socket, "SO_EXCLUSIVEADDRUSE")  # on Windows it would share a port in use

    def __init__(self, address: Address) -> None:
        resolved = address.resolve()[0]
        try:
            self.address_family, *_, place = socket.getaddrinfo(resolved.host, resolved.port)[0]  # with its IPv6 scope
            super().__init__(place, _Handler)  # type: ignore[arg-type]
        except OSError as error:
            raise GradwireError(f"--web cannot listen on {address}: {error.strerror}") from None
        self.address = Address(address.host, self.server_address[1])
        self.is_private = address.is_loopback()
        self._thread = threading.Thread(target=self.serve_forever, name="gradwire-web", daemon=True)
        self._lock = threading.Lock()
        self._plots: dict[str, bytes] = {}
        self._redraw_at = 0.0
        self._connections: list[socket.socket] = []  # oldest first

    def show(self, label: str, snapshot: Callable[[], Snapshot], token: str = "") -> None:
        """The token is part of the page's address. A cookie would also go to other users' ports of this host."""
        self._label, self._snapshot, self._token = label, snapshot, token
        self.path = f"/?token={token}" if token else "/"
        self._thread.start()

    def admits(self, query: str) -> bool:
        given = parse_qs(query).get("token", [""])[0]
        return not self._token or hmac.compare_digest(given.encode(), self._token.encode())

    def close(self) -> None:
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()

    def page(self) -> bytes:
        from gradwire.monitor.plots import draw_plots  # matplotlib loads only if somebody looks

        with self._lock:
            runs = {self._label: self._snapshot()}
            if time.monotonic() >= self._redraw_at or "loss" not in self._plots:
                began = time.thread_time()
                self._plots = draw_plots(runs) if runs[self._label].losses.count else {}
                self._redraw_at = time.monotonic() + (time.thread_time() - began) / _DRAWING_SHARE
            return render_page(runs, self._plots, _REFRESH_SECONDS).encode()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Past half of the limit the oldest are cut, so that idle ones cannot keep a reader out."""
        self._connections = [connection for connection in self._connections if connection.fileno() >= 0]
        for connection in self._connections[: -MAX_CONNECTIONS // 2]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._connections.append(request)
        return len(self._connections) <= MAX_CONNECTIONS

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("--web could not answer a request", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: WebView
    timeout = 30

    def do_GET(self) -> None:
        route, _, query = self.path.partition("?")
        if self.server.is_private and not _is_local(self.headers.get("Host", ""), self.server.address.host):
            self.send_error(HTTPStatus.FORBIDDEN, "use localhost")  # or any site could read it by DNS rebinding
        elif route != "/":
            self.send_error(HTTPStatus.NOT_FOUND)
        elif not self.server.admits(query):
            self.send_error(HTTPStatus.FORBIDDEN, "this page needs a token: open the address that the server printed")
        else:
            page = self.server.page()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(page)))
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(page)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _is_local(header: str, own_host: str) -> bool:
    try:
        host = urlsplit(f"//{header}").hostname or ""
        return host == own_host or names_loopback(host)
    except ValueError:
        return False
