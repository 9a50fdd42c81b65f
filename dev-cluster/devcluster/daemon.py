"""The background process of `dev-cluster up`. Its settings, secrets among them, arrive on standard input."""

import fcntl
import json
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from devcluster.cluster import Cluster
from devcluster.errors import Refused
from devcluster.server.serve import flyte_config, serve
from devcluster.state import State
from devcluster.storage import S3Endpoint


def run(state: State, settings: dict[str, Any]) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    port, s3 = settings.pop("port"), settings.pop("s3")
    settings["secrets"] = {(group, key): value for group, key, value in settings["secrets"]}
    if s3:
        settings["storage"] = S3Endpoint(**s3)
    with state.lock.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"Another cluster is using {state.directory}. Choose another --state.") from None
        shutil.rmtree(state.data, ignore_errors=True)
        state.data.mkdir(mode=0o700, exist_ok=True)
        with Cluster(state.data, **settings) as cluster, serve(cluster, port) as endpoint:
            state.config.touch(mode=0o600)
            state.config.write_text(flyte_config(cluster, endpoint))
            state.announce(endpoint=endpoint, isolated=cluster.isolated, store=cluster.store.base)
            while not stop.wait(0.2):  # the signal may land on another thread, and only this one runs handlers
                pass


if __name__ == "__main__":
    try:
        run(State(Path.cwd()), json.load(sys.stdin))
    except Refused as refusal:
        sys.exit(str(refusal))
