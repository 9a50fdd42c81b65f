"""The jobs of benchmarks/hangs.py. In each, the rank `special` hangs, or holds the others up for `seconds`."""

import asyncio
import contextlib
import ctypes
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from flytekitplugins.multigpu import slow_section


def compute(seconds):
    """On a quarter of a core."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        began = time.thread_time()
        while time.thread_time() - began < 0.015:
            sum(range(1000))
        time.sleep(0.045)


def begin(gang, steps):
    from toolkit import shared

    for _ in range(steps):
        gang.sum()
    shared(f"began-{gang.rank}").write_text(str(time.time()))


def hold_up(kind, seconds):
    if kind.endswith("hangs"):
        threading.Event().wait()
    compute(seconds)


def plain(kind: str, special: int, step: int, seconds: float, port: int):
    from toolkit import Gang

    gang = Gang()
    begin(gang, 0 if kind == "first step" else step)
    if kind == "in turn":
        for turn in range(gang.size):
            compute(seconds / gang.size * (turn == gang.rank))
            gang.sum()
    elif gang.rank != special:
        pass
    elif kind in ("first step", "compute"):
        compute(seconds)
    elif kind == "write":
        with open("scratch", "wb", buffering=0) as file:
            for _ in range(int(10 * seconds)):
                file.write(bytes(65536))
                time.sleep(0.1)
    elif kind == "children":
        loop = "while :; do i=0; while [ $i -lt 15000 ]; do i=$((i + 1)); done; sleep 0.04; done"
        subprocess.run(["timeout", str(seconds), "sh", "-c", loop])
    elif kind == "section":
        with slow_section("a wait", timeout=10 * seconds):
            time.sleep(seconds)
    elif kind == "sleep":
        time.sleep(1000)
    elif kind == "lock":
        lock = threading.Lock()
        lock.acquire(), lock.acquire()
    elif kind == "skip":
        with contextlib.suppress(ZeroDivisionError):
            gang.sum(1 / 0)
        threading.Event().wait()
    elif kind == "loader":
        list(gang.torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: time.sleep(1000)))
    elif kind == "sigstop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif kind == "gil":
        ctypes.PyDLL(None).sleep(1000)
    gang.sum()


def with_a_service(kind: str, special: int, step: int, seconds: float, port: int):
    from toolkit import Gang

    def call(request=b"?"):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(request)
            connection.recv(1)

    def calls(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            call()

    async def async_calls(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"?")
            await reader.read(1)
            writer.close()

    async def hang_beside_a_logger():
        logger = asyncio.create_task(async_calls(1000))
        await asyncio.Event().wait()
        await logger

    gang = Gang()
    begin(gang, step)
    if gang.rank != special:
        pass
    elif kind == "calls":
        calls(seconds)
    elif kind == "pool":
        ThreadPoolExecutor(1).submit(calls, seconds).result()
    elif kind == "asyncio":
        asyncio.run(async_calls(seconds))
    elif kind == "logger":
        threading.Thread(target=calls, args=(1000,), daemon=True).start()
        threading.Event().wait()
    elif kind == "logger in a loop":
        asyncio.run(hang_beside_a_logger())
    elif kind == "no answer":
        call(b"")
    gang.sum()


def with_a_heartbeat(kind: str, special: int, step: int, seconds: float, port: int):
    from toolkit import Gang

    gang, is_over = Gang(), threading.Event()
    group = None if gang.on_horovod else gang.library.new_group()
    if gang.on_horovod:  # With two threads, operations without a name would not pair up.
        gang.sum = lambda: gang.library.allreduce(gang.torch.ones(1), name="step")

    def beat():
        votes = 0
        while not votes:
            tensor = gang.torch.full([50_000 if "large" in kind else 1], float(is_over.wait(0.3)))
            if gang.on_horovod:
                gang.library.allreduce_(tensor, name="heartbeat")
            else:
                gang.library.all_reduce(tensor, group=group)
            votes = tensor[0].item()

    (heart := threading.Thread(target=beat, daemon=True)).start()
    begin(gang, step)
    if gang.rank == special:
        hold_up(kind, seconds)
    gang.sum()
    is_over.set()
    heart.join()


def with_a_listener(kind: str, special: int, step: int, seconds: float, port: int):
    """Each rank listens to the one before it, for a message that comes only at the end."""
    from toolkit import Gang

    gang = Gang()
    dist, group = gang.library, gang.library.new_group()
    listener = threading.Thread(target=dist.recv, args=(gang.torch.ones(1), (gang.rank - 1) % gang.size, group))
    listener.start()
    begin(gang, step)
    if kind == "idle receive":
        time.sleep(seconds)
    elif gang.rank == special:
        hold_up(kind, seconds)
    gang.sum()
    dist.send(gang.torch.ones(1), (gang.rank + 1) % gang.size, group)
    listener.join()


def in_a_thread(kind: str, special: int, step: int, seconds: float, port: int):
    """The main thread only looks on."""
    from toolkit import Gang

    gang = Gang()

    def train():
        begin(gang, step)
        if gang.rank == special:
            hold_up(kind, seconds)
        gang.sum()

    (thread := threading.Thread(target=train)).start()
    while thread.is_alive():
        time.sleep(0.2)


def over_a_slow_link(kind: str, special: int, step: int, seconds: float, port: int):
    from toolkit import Gang, wait_for

    gang = Gang()
    begin(gang, step)
    with slow_section("until the link is slow"):
        wait_for("throttled")
    tensor, began = gang.torch.ones(int(seconds * 250_000)), time.monotonic()
    (gang.library.broadcast_ if gang.on_horovod else gang.library.broadcast)(tensor, special)
    gang.sum()
    assert time.monotonic() - began > 0.9 * seconds, "The link was not slow."


def with_its_own_timeout(kind: str, special: int, step: int, seconds: float, port: int):
    from toolkit import Gang

    gang = Gang()
    group = gang.library.new_group(timeout=timedelta(seconds=seconds if kind.endswith("hangs") else 7200))
    begin(gang, step)
    if gang.rank == special:
        time.sleep(1000 if kind.endswith("hangs") else seconds)
    gang.library.barrier(group)


def with_an_exception(kind: str, special: int, step: int, seconds: float, port: int):
    from toolkit import Gang

    gang, batches = Gang(), queue.Queue(2)

    def load():
        if gang.rank == special:
            raise LookupError("a record has " + "no label")
        return 1

    begin(gang, step)
    if kind == "prefetch thread":
        threading.Thread(target=lambda: batches.put(load()), daemon=True).start()
        gang.sum(batches.get())
        return
    closing = None if gang.on_horovod else gang.library.new_group()
    try:
        gang.sum(load())
    finally:
        gang.library.barrier() if gang.on_horovod else gang.library.barrier(closing)


def with_a_model(kind: str, special: int, step: int, seconds: float, port: int):
    """The special rank is held up inside the forward pass of a third step."""
    from toolkit import Gang

    gang = Gang()
    torch, steps = gang.torch, []

    def before_forward(module, inputs):
        if len(steps) == 3 and gang.rank == special and not hasattr(module, "was_held_up"):
            module.was_held_up = True
            hold_up(kind, seconds)

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model[0].register_forward_pre_hook(before_forward)
    batch = torch.ones(2 * gang.size, 8)
    if kind.startswith("pipeline"):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        stage = PipelineStage(model, gang.rank, gang.size, torch.device("cpu"))
        schedule = Schedule1F1B(stage, gang.size, loss_fn=torch.nn.functional.mse_loss)

        def train():
            schedule.step(*[batch] * stage.is_first, target=batch if stage.is_last else None)
    else:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (gang.size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)

        def train():
            model(batch).sum().backward()

    for number in range(4):
        steps.append(number)
        if len(steps) == 3:
            begin(gang, 1)
        train()
    gang.sum()


def with_a_compiler(kind: str, special: int, step: int, seconds: float, port: int):
    """Only the special rank compiles. The healthy one has Inductor build C++ with a cold cache."""
    from toolkit import Gang, shared

    gang = Gang()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(shared("inductor"))

    def forward(tensor):
        tensor = tensor.sin() + 1
        if kind.endswith("hangs"):
            shared(f"began-{gang.rank}").write_text(str(time.time()))
            time.sleep(1000)
        return tensor

    begin(gang, step)
    if gang.rank == special:
        options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
        how = {"backend": "aot_eager"} if kind.endswith("hangs") else {"options": options}
        gang.torch.compile(forward, **how)(gang.torch.ones(8))
    gang.sum()


HELPERS = (compute, begin, hold_up)
HANGS = {
    **dict.fromkeys(("sleep", "lock", "skip", "loader", "sigstop", "gil"), plain),
    **dict.fromkeys(("logger", "logger in a loop", "no answer"), with_a_service),
    **dict.fromkeys(("heartbeat, hangs", "large heartbeat, hangs"), with_a_heartbeat),
    "listener, hangs": with_a_listener,
    "thread, hangs": in_a_thread,
    "own timeout, hangs": with_its_own_timeout,
    **dict.fromkeys(("finally", "prefetch thread"), with_an_exception),
    **dict.fromkeys(("pipeline, hangs", "fsdp2, hangs"), with_a_model),
    "compiled, hangs": with_a_compiler,
}
HEALTHY = {
    **dict.fromkeys(("first step", "compute", "write", "children", "section", "in turn"), plain),
    **dict.fromkeys(("calls", "pool", "asyncio"), with_a_service),
    "heartbeat": with_a_heartbeat,
    **dict.fromkeys(("listener", "idle receive"), with_a_listener),
    "thread": in_a_thread,
    "slow link": over_a_slow_link,
    "own timeout": with_its_own_timeout,
    **dict.fromkeys(("pipeline", "fsdp2"), with_a_model),
    "compiles": with_a_compiler,
}
ONLY_ON_TORCH = (with_a_listener, with_its_own_timeout, with_a_model)
