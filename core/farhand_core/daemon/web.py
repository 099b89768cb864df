"""A small read-only HTTP server, for the dashboard and for metrics.

No browser trusts the token's certificate, so with that the port speaks both HTTP and HTTPS. In
clear, other machines get in with the view key alone.
"""

from __future__ import annotations

import contextlib
import hmac
import http.server
import logging
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from farhand_core.daemon.sparing import refusals
from farhand_core.errors import FarhandError, UnavailableError
from farhand_core.net import auth, tls
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Credentials, Encryption

log = logging.getLogger("farhand.web")

_MAX_CONNECTIONS = 64
_PATIENCE_SECONDS = 10.0
_STOP_POLL_SECONDS = 0.2
_TEXT = "text/plain; charset=utf-8"
_VIEW_KEY_ONLY = (
    "missing or wrong view key. From another machine and in clear, the token is not taken: "
    "send what `farhand view-key` prints"
)

# Even if a name were ever taken for markup, it could neither run nor load anything.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Page(NamedTuple):
    """What one path serves. A public page needs no token, so it must tell nothing."""

    content_type: str
    render: Callable[[], bytes]
    is_public: bool = False


class Access(NamedTuple):
    """A daemon's own settings, which guard its pages as they do its gRPC port."""

    token: str | None
    no_auth: bool
    tls: Encryption


@contextlib.contextmanager
def serving(what: str, listen: str, pages: Mapping[str, Page], access: Access) -> Iterator[None]:
    """Serves `pages`, on threads of their own, for the length of a `with` block."""
    address = Address.parse(listen)
    token = auth.server_token(address, access.token, no_auth=access.no_auth)
    credentials = Credentials.of_server(access.tls, token)
    try:
        server = _Server(address, pages, token, credentials)
    except OSError as error:
        raise UnavailableError(f"can't serve {what} on {address}: {error.strerror}") from None
    bound = address._replace(port=server.server_address[1])
    scheme = "https" if access.tls else "http"
    log.info("serving %s at %s://%s%s", what, scheme, bound, next(iter(pages)))
    with server:
        threading.Thread(
            target=server.serve_forever, args=[_STOP_POLL_SECONDS], name="farhand-web", daemon=True
        ).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(
        self,
        address: Address,
        pages: Mapping[str, Page],
        token: str | None,
        credentials: Credentials | None,
    ) -> None:
        self.pages = pages
        self._token = token
        self._context = credentials and credentials.context(server_side=True)
        self._requires_tls = bool(credentials and not credentials.is_from_token)
        self._places = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        family, _, _, _, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        self.address_family = family
        super().__init__(where, _Handler)  # type: ignore[arg-type]

    def admits(self, header: str, *, is_private: bool) -> bool:
        if self._token is None:
            return True
        offered = header.encode(errors="replace")
        key = auth.view_key(self._token)
        # The dashboard can't tell a key from a token, and so sends the key's own key.
        secrets = [key, auth.view_key(key), *([self._token] if is_private else [])]
        return any(hmac.compare_digest(offered, f"Bearer {each}".encode()) for each in secrets)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Turns callers away past a limit, so that they can't use up the daemon's threads."""
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(_PATIENCE_SECONDS)
            # Here, so that a slow handshake holds up nobody else.
            if self._context and (self._requires_tls or tls.is_offered(request)):
                request = self._context.wrap_socket(request, server_side=True)
            with request:
                _Handler(request, client_address, self)
        except OSError as error:
            log.debug("a connection from %s broke: %s", client_address[0], error)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("a page failed")


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path.partition("?")[0])
        if page is None:
            self._answer(HTTPStatus.NOT_FOUND, _TEXT, b"there is no such page")
        elif not page.is_public and (refusal := self._refusal()):
            refusals.warning("refused a page to %s, which lacks the key", self.client_address[0])
            self._answer(HTTPStatus.UNAUTHORIZED, _TEXT, refusal.encode())
        else:
            try:
                self._answer(HTTPStatus.OK, page.content_type, page.render())
            except FarhandError as error:
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, str(error).encode())

    def _refusal(self) -> str | None:
        is_encrypted = isinstance(self.connection, ssl.SSLSocket)
        is_private = is_encrypted or Address(*self.client_address[:2]).is_loopback
        if self.server.admits(self.headers.get("Authorization", ""), is_private=is_private):
            return None
        return auth.REFUSAL if is_private else _VIEW_KEY_ONLY

    def _answer(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        headers = {"Content-Type": content_type, "Content-Length": str(len(body)), **_HEADERS}
        if status is HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = "Bearer"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def version_string(self) -> str:
        return "farhand"

    def log_message(self, format: str, *args: Any) -> None:
        """Logs no requests, since someone may have put a token in the path."""
