"""Answers count as work when the rank waits for them, and not when a logger gets them. On processes, without a job."""

import datetime
import inspect
import os
import socketserver
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, Timeouts
from flytekitplugins.multigpu.agent.ranks import Rank
from flytekitplugins.multigpu.hangs.agent import kernel, work
from flytekitplugins.multigpu.hangs.agent.calls import CallMeter
from flytekitplugins.multigpu.hangs.agent.rank_processes import RankProcesses
from flytekitplugins.multigpu.hangs.agent.tracker import RankTracker
from flytekitplugins.multigpu.hangs.core.rank_messages import ANSWERS, RankStatus
from flytekitplugins.multigpu.settings.platform import resolve


def rank(directory, port, tls_port, code):
    """Prints the processes that it waits for, as a rank reports them."""
    import asyncio
    import concurrent.futures as futures
    import ctypes
    import multiprocessing.pool
    import os
    import queue
    import select
    import socket
    import ssl
    import subprocess
    import threading
    import time

    from flytekitplugins.multigpu.hangs.rank import answers

    def call(_=None, tls=False):
        with socket.create_connection(("127.0.0.1", tls_port if tls else port)) as connection:
            connection = ssl._create_unverified_context().wrap_socket(connection) if tls else connection
            connection.sendall(b"?")
            connection.recv(10)

    def calls(then=lambda: None):
        while True:
            call()
            then()

    async def async_calls():
        while True:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"?")
            await reader.read(10)
            writer.close()

    async def beside_a_logger(main):
        logger = asyncio.create_task(async_calls())
        await main()
        logger.cancel()

    def native_calls():
        connection, library = socket.create_connection(("127.0.0.1", port)), ctypes.CDLL(None)
        while library.send(connection.fileno(), b"?", 1, 0):
            library.recv(connection.fileno(), ctypes.create_string_buffer(10), 10, 0)

    def start(target, *args):
        (thread := threading.Thread(target=target, args=args, daemon=True)).start()
        return thread

    def report(callers):
        while not time.sleep(0.2):
            with open(f"{directory}/draft", "w") as file:
                print(*callers.look(), file=file)
            os.replace(f"{directory}/draft", f"{directory}/callers")

    answers.install(directory)
    start(report, answers.Callers())
    modules = (asyncio, futures, multiprocessing, queue, select, socket, subprocess, threading, time)
    exec(code, {**locals(), **{module.__name__: module for module in modules}})


SHELL_CALL = "['bash', '-c', f'exec 3<>/dev/tcp/127.0.0.1/{port}; echo >&3; read -n1 <&3']"
AT_WORK = {
    "new connections": "calls()",
    "tls": "while True: call(tls=True)",
    "pool": "list(futures.ThreadPoolExecutor(2).map(call, range(9999)))",
    "as completed": "pool = futures.ThreadPoolExecutor(1); list(futures.as_completed([pool.submit(calls)]))",
    "thread pool": "multiprocessing.pool.ThreadPool(2).map(call, range(9999))",
    "joined thread": "start(calls).join()",
    "queue": "q = queue.Queue(); start(lambda q: calls(lambda: q.put(1)), q)\nwhile True: q.get()",
    "asyncio": "asyncio.run(async_calls())",
    "to_thread": "asyncio.run(asyncio.to_thread(calls))",
    "loop in a thread": "loop = asyncio.new_event_loop(); start(loop.run_forever)\n"
    "asyncio.run_coroutine_threadsafe(async_calls(), loop).result()",
    "child process": "child = multiprocessing.get_context('fork').Process(target=calls); child.start(); child.join()",
    "program": f"while True: subprocess.run({SHELL_CALL})",
    "native client": "native_calls()",
}
HUNG = {
    "logger and sleep": "start(calls); time.sleep(999)",
    "logger and polling": "start(calls); start(native_calls)\nwhile True: time.sleep(0.02)",
    "logger and queue": "start(calls); q = queue.Queue()\n"
    "while True:\n try: q.get(timeout=0.1)\n except queue.Empty: pass",
    "logger in another pool": "futures.ThreadPoolExecutor(1).submit(calls)\n"
    "futures.ThreadPoolExecutor(1).submit(time.sleep, 999).result()",
    "logger in the loop": "asyncio.run(beside_a_logger(lambda: asyncio.Event().wait()))",
    "monitor process": "multiprocessing.get_context('fork').Process(target=calls).start()\n"
    "subprocess.run(['sleep', '999'])",
    "no answer": "start(calls); s = socket.create_connection(('127.0.0.1', port), 0.1)\n"
    "while True:\n try: s.recv(1)\n except TimeoutError: pass",
}


class Service(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), None)
        self._tls, self.answers = tls, 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, connection, _):
        connection = self._tls.wrap_socket(connection, server_side=True) if self._tls else connection
        while connection.recv(10):
            time.sleep(0.4)
            connection.sendall(b"!")
            self.answers += 1

    def handle_error(self, *_):
        pass  # A client has been killed.


def tls_context(file):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now = datetime.datetime.now()
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(secret + certificate.public_bytes(pem))
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file)
    return context


def is_seen_at_work(directory, code):
    """While the service gives ten answers, after the first three."""
    directory.mkdir()
    plain, secure = Service(), Service(tls_context(directory / "key"))
    arguments = (str(directory), plain.server_address[1], secure.server_address[1], code)
    process = subprocess.Popen(
        [sys.executable, "-c", f"{inspect.getsource(rank)}rank{arguments}"], start_new_session=True
    )
    meter, families = CallMeter(directory / ANSWERS), RankProcesses()

    def measure(until):
        callers = list(map(int, (directory / "callers").read_text().split()))
        children = families.scan({process.pid: 0}).get(0, [])
        seen = meter.measure(process.pid, children, callers, kernel.tcp_bytes(), set())
        assert process.poll() is None
        time.sleep(0.1)
        return [seen] if plain.answers + secure.answers >= until or (seen and until > 3) else None

    try:
        wait_until(lambda: (directory / "callers").exists() or None, 90, lambda: f"{code} did not start")
        wait_until(lambda: measure(3), 90, lambda: f"{code} gets no answers")
        until = plain.answers + secure.answers + 10
        return wait_until(lambda: measure(until), 90, lambda: f"{code} gets no answers")[0]
    finally:
        os.killpg(process.pid, 9)
        process.wait()
        for service in (plain, secure):
            service.shutdown()
            service.server_close()


@pytest.mark.slow
def test_only_answers_that_the_rank_waits_for_are_work(tmp_path):
    programs = {**AT_WORK, **HUNG}
    with ThreadPoolExecutor(7) as pool:
        seen = pool.map(lambda name: is_seen_at_work(tmp_path / name, programs[name]), programs)
        assert dict(zip(programs, seen, strict=True)) == {name: name in AT_WORK for name in programs}


@pytest.mark.slow
def test_a_job_waits_for_a_service_and_a_logger_hides_no_hang(jobs):
    def score(port: int):
        import socket

        from toolkit import Gang

        def call():
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(b"?")
                connection.recv(10)

        def log():
            while True:
                call()

        gang = Gang()
        gang.sum()
        for _ in range(15 * (gang.rank == 0)):
            call()
        gang.sum()
        if gang.rank == 1:
            threading.Thread(target=log, daemon=True).start()
            time.sleep(1000)  # the real hang
        gang.sum()

    jobs.cluster_options["isolate"] = False  # To reach the service on loopback.
    with Service() as service:
        options = ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=3))
        summary, location = (
            jobs.start(score, options, {"port": service.server_address[1]}).error().message.split("\n")[:2]
        )
        service.shutdown()
    assert summary.startswith("rank 1 on pod") and "`hang` limit" in summary and "# the real hang" in location


@pytest.mark.parametrize("kind", [work.NETWORK, work.IO])
def test_a_rank_whose_work_cannot_be_read_gets_the_collective_limit(tmp_path, monkeypatch, kind):
    tracker = RankTracker(Rank(0, tmp_path), resolve(ElasticTorch().request(), {}), 0.0)
    tracker.meter.measure(0, os.getpid(), [], kernel.tcp_bytes())
    assert tracker.meter.unreadable == [] and tracker.state(400).quiet == 400
    if kind == work.NETWORK:
        monkeypatch.setattr(kernel, "_SOCK_DIAG_BY_FAMILY", 99)  # The kernel refuses this request.
    else:
        monkeypatch.setattr(kernel, "_read", lambda path: [])
    tracker.meter.measure(1, os.getpid(), [], kernel.tcp_bytes())
    tracker.unreadable = tracker.meter.unreadable
    tracker.heard(400, RankStatus())
    assert tracker.state(400).quiet == 0 and f"{kind} cannot be read" in tracker.state(400).work
    assert tracker.state(1800).quiet == 1800
