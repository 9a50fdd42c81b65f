"""Uploads, and the data behind flyte:// addresses."""

import http.server
import re
import secrets
import threading
from typing import Any

from flyteidl.service import dataproxy_pb2

from devcluster.errors import Refused
from devcluster.server.executions import Executions
from devcluster.server.rpc import NotFound
from devcluster.storage import BlobStore, digest_folder, md5_of

FLYTE_URL = re.compile(
    r"flyte://v1/[^/]+/[^/]+/(?P<execution>[^/]+)(?:/(?P<node>[^/]+)(?:/\d+)?)??/(?P<kind>[iod])(?:/(?P<name>[^/]+))?"
)


class DataProxy:
    def __init__(self, store: BlobStore, executions: Executions) -> None:
        self._store, self._executions = store, executions
        grants: dict[str, tuple[str, bytes]] = {}

        class Upload(http.server.BaseHTTPRequestHandler):
            def do_PUT(self) -> None:
                if self.path not in grants:
                    return self.send_error(403, "Ask CreateUploadLocation for an address first.")
                uri, md5 = grants[self.path]
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if md5 and md5_of(data) != md5:
                    return self.send_error(400, "The upload does not have the announced MD5.")
                store.write(uri, data)
                self.send_response(200)
                self.end_headers()

            def log_message(self, format: str, *args: Any) -> None:
                """Upload addresses are credentials."""

        self._grants = grants
        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Upload)
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()

    def CreateUploadLocation(self, request: Any) -> Any:
        folder = request.filename_root or digest_folder(request.content_md5)
        uri = self._store.upload_uri(request.project, request.domain, folder, request.filename or secrets.token_hex(10))
        path = f"/{secrets.token_hex()}"
        self._grants[path] = uri, request.content_md5
        url = f"http://127.0.0.1:{self._http.server_port}{path}"
        return dataproxy_pb2.CreateUploadLocationResponse(signed_url=url, native_url=uri)

    def GetData(self, request: Any) -> Any:
        url = FLYTE_URL.fullmatch(request.flyte_url)
        if url is None or (url["kind"] == "d" and not url["node"]):
            raise Refused("Expected flyte://v1/<project>/<domain>/<execution>/<node>/<i, o or d>[/<name>].")
        entry = self._executions.find(url["execution"])
        if url["kind"] == "d":
            decks = [f"{attempt.output_prefix}/deck.html" for attempt in entry.node(url["node"]).attempts[-1:]]
            if not decks or self._store.read_if_there(decks[0]) is None:
                raise NotFound(f"Node {url['node']} has no deck.")
            return dataproxy_pb2.GetDataResponse(pre_signed_urls={"signed_url": decks})
        source = entry.node(url["node"]) if url["node"] else entry
        values = source.inputs if url["kind"] == "i" else source.outputs
        if values is None or (url["name"] and url["name"] not in values.literals):
            raise NotFound(f"There is nothing at {request.flyte_url}.")
        if url["name"]:
            return dataproxy_pb2.GetDataResponse(literal=values.literals[url["name"]])
        return dataproxy_pb2.GetDataResponse(literal_map=values)
