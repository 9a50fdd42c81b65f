"""An S3 server on loopback that can be made to fail: moto, behind a proxy that takes orders from the test."""

import dataclasses
import http.client
import re
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from devcluster.storage import S3Endpoint, S3Server

_BLOCK = 1 << 16
_TRY_AGAIN = b"<Error><Code>SlowDown</Code><Message>Later.</Message></Error>"


@dataclasses.dataclass
class Fault:
    """`kind` is "error" (503), "stall", "drop" (the connection closes), "slow" or "garble"."""

    kind: str
    method: str = ""
    key: str = ""
    bytes_per_second: float = 0.0
    hits: list[str] = dataclasses.field(default_factory=list)
    """The method and path of each request that met it."""


class FaultyStore:
    """Give `endpoint` to a cluster as its `storage`. `direct` is the same store without the faults."""

    def __init__(self, directory):
        self._moto = S3Server(directory)
        self.direct = self._moto.endpoint
        self.faults = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.store = self
        self.endpoint = S3Endpoint(f"http://127.0.0.1:{self._server.server_port}")
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def add(self, kind, **details):
        """`method` and `key` are patterns that a request must match."""
        self.faults.append(fault := Fault(kind, **details))
        return fault

    def heal(self):
        self.faults.clear()

    def close(self):
        self.heal()
        self._server.shutdown()
        self._server.server_close()
        self._moto.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Pods are killed in the middle of requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _fault(self):
        path = urllib.parse.unquote(self.path)
        faults = self.server.store.faults.copy()
        return next((f for f in faults if re.search(f.method, self.command) and re.search(f.key, path)), Fault("none"))

    def _blocks(self, size):
        for start in range(0, size, _BLOCK):
            length = min(_BLOCK, size - start)
            if (fault := self._fault()).kind == "slow":
                time.sleep(length / fault.bytes_per_second)
            yield start, length

    def _serve(self):
        self._fault().hits.append(f"{self.command} {self.path}")
        while (fault := self._fault()).kind == "stall":
            time.sleep(0.05)
        size = int(self.headers["Content-Length"] or 0)
        body = b"".join(self.rfile.read(length) for _, length in self._blocks(size))
        if fault.kind == "drop" or len(body) < size:
            self.close_connection = True
            return
        status, headers, data = (503, {}, _TRY_AGAIN) if fault.kind == "error" else self._ask_moto(body)
        if fault.kind == "garble" and self.command == "GET" and status < 300 and data:
            data = data[:-1] + bytes([data[-1] ^ 1])
            headers = {name: value for name, value in headers.items() if "checksum" not in name}
        self.send_response_only(status)
        for name, value in {"content-length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        for start, length in self._blocks(0 if self.command == "HEAD" else len(data)):
            self.wfile.write(data[start : start + length])

    def _ask_moto(self, body):
        moto = http.client.HTTPConnection(urllib.parse.urlsplit(self.server.store.direct.url).netloc)
        try:
            moto.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = moto.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            kept = {name: value for name, value in headers.items() if name not in ("connection", "transfer-encoding")}
            return answer.status, kept, answer.read()
        finally:
            moto.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve
