"""An HTTP server on loopback that notes what it sends, and fails when it is told to."""

import contextlib
import hashlib
import http.client
import http.server
import re
import threading


class Server(http.server.ThreadingHTTPServer):
    """Serves `files`, or else passes requests on to the loopback port `upstream`.

    Attributes:
        faults: For the next requests of each method, a status to answer, "cut" or a function.
        sent: The bytes of the bodies of successful GETs.
        marks: Gives the headers that tell a file's version, from its bytes.
        refusal_headers: Go with the status of a fault.
        uploads: The sizes of the bodies of PUTs.
    """

    def __init__(self, upstream=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = upstream
        self.reset()

    def reset(self):
        self.files, self.redirects, self.paths = {}, {}, []
        self.faults = {"GET": [], "HEAD": [], "PUT": [], "POST": [], "DELETE": []}
        self.has_ranges = True
        self.marks = lambda data: {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        self.refusal_headers = {}
        self.sent, self.uploads = [], []

    def handle_error(self, request, client_address):
        pass


@contextlib.contextmanager
def serving(upstream=None):
    with Server(upstream) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class _Handler(http.server.BaseHTTPRequestHandler):
    def respond(self):
        server = self.server
        server.paths.append(self.path)
        if self.headers.get("Expect"):
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT":
            server.uploads.append(len(request))
        faults = server.faults[self.command]
        fault = faults.pop(0) if faults else None
        if callable(fault):
            fault()
        if isinstance(fault, int):
            status, headers, body = fault, server.refusal_headers, b""
        else:
            status, headers, body = self.forward(request) if server.upstream else self.look_up()
        if self.command == "GET" and status < 300:
            server.sent.append(len(body))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def look_up(self):
        if self.path in self.server.redirects:
            return 302, {"Location": self.server.redirects[self.path]}, b""
        if (data := self.server.files.get(self.path)) is None:
            return 404, {}, b""
        headers = self.server.marks(data)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and self.server.has_ranges:
            part = data[int(wanted[1]) : int(wanted[2]) + 1]
            span = f"bytes {wanted[1]}-{int(wanted[1]) + len(part) - 1}/{len(data)}"
            return 206, {**headers, "Content-Range": span}, part
        return 200, headers, data

    def forward(self, request):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        ) as up:
            up.request(self.command, self.path, request, headers)
            reply = up.getresponse()
            own = ("server", "date", "connection")
            headers = {k.title(): v for k, v in reply.getheaders() if k.lower() not in own}
            return reply.status, headers, reply.read()

    def log_message(self, *args):
        pass
