"""However a rank ends, the task ends with one verdict, and it is the first cause."""

import atexit
import ctypes
import os
import signal
import sys
import threading
import time

import pytest
from flytekit.core.base_task import IgnoreOutputs
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts, slow_section
from harness import needs_root
from toolkit import Gang, count_run, own_rank, shared, wait_for


def assert_headline(error, *parts):
    headline = "\n".join(error.message.splitlines()[:3])
    assert [part for part in parts if part not in headline] == []


@pytest.mark.parametrize(
    ("config", "cluster_options"),
    [(SafeHorovod, {"storage": "s3"}), (ElasticTorch, {"error_aggregation": True})],
    ids=["horovod-s3", "torch-aggregated"],
)
@pytest.mark.slow
def test_bystanders_that_fail_first_and_by_their_own_clock_are_not_blamed(jobs, config, cluster_options):
    def train() -> float:
        gang = Gang()
        gang.sum()
        if gang.rank == 3:
            try:
                raise KeyError("the real cause")
            finally:
                gang.leave()
                wait_for("a bystander has failed")
                time.sleep(0.5)
        real_time = time.time
        time.time = lambda: real_time() - 3600
        try:
            return gang.sum()
        except Exception as error:
            shared("a bystander has failed").touch()
            raise OSError("wrapped by the user") from error

    jobs.cluster_options.update(cluster_options)
    job = jobs.start(train, config(nnodes=2, nproc_per_node=2))
    assert_headline(job.error(), "rank 3 on pod", "KeyError: 'the real cause'")
    bystanders = [line for line in job.logs().splitlines() if "wrapped by the user" in line]
    assert bystanders and all("] Lost contact with another rank: " in line for line in bystanders)


def test_a_failure_sends_no_sigterm_into_another_ranks_exit_handlers(jobs):
    def work() -> None:
        def flush():
            signal.signal(signal.SIGTERM, lambda *_: shared("cut short").touch())
            shared("flushing").touch()
            time.sleep(600)

        if own_rank() == 1:
            atexit.register(flush)
        else:
            wait_for("flushing")
            raise ValueError("a bug")

    assert "a bug" in jobs.start(work, ElasticTorch(nproc_per_node=2)).error().message
    assert not (jobs.shared / "cut short").exists()


def end(how: str) -> int:
    gang = Gang()
    gang.sum()
    if gang.rank == 0:
        atexit.register(shared("rank 0 has returned").touch)
        return 1
    wait_for("rank 0 has returned")
    if how == "sys.exit":
        sys.exit(0)
    if how == "os._exit":
        os._exit(0)
    if how == "segfault":
        ctypes.string_at(0)
    if how == "base exception":
        raise BaseException("not an Exception")
    if how == "interrupt":
        raise KeyboardInterrupt
    if how == "huge":
        raise ValueError("x" * 5_000_000 + "\udcff")
    if how == "handled sigterm":
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.kill(os.getpid(), signal.SIGTERM)
    if how == "sigterm in asyncio":
        import asyncio

        async def stop_early():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stop := asyncio.Event()).set)
            os.kill(os.getpid(), signal.SIGTERM)
            await stop.wait()

        asyncio.run(stop_early())
    if how == "killed in an exit handler":
        atexit.register(os.kill, os.getpid(), signal.SIGKILL)
    return 1


@pytest.mark.parametrize(
    ("how", "code", "words"),
    [
        ("sys.exit", "USER:RuntimeError", ["called sys.exit(0)", "owes outputs", "in end: sys.exit(0)"]),
        ("os._exit", "RankCrashed", ["exited with status 0"]),
        ("segfault", "RankCrashed", ["SIGSEGV", "in end: ctypes.string_at(0)"]),
        ("handled sigterm", "RankCrashed", ["was sent SIGTERM"]),
        ("sigterm in asyncio", "RankCrashed", ["was sent SIGTERM"]),
        ("killed in an exit handler", "RankCrashed", ["SIGKILL in its exit handlers"]),
        ("base exception", "USER:RuntimeError", ["BaseException: not an Exception"]),
        ("interrupt", "USER:RuntimeError", ["KeyboardInterrupt"]),
        ("huge", "USER:RuntimeError", ["ValueError: xxx"]),
    ],
)
@pytest.mark.exhaustive(
    except_for=[
        "sys.exit-USER:RuntimeError-words0",
        "os._exit-RankCrashed-words1",
        "handled sigterm-RankCrashed-words3",
        "sigterm in asyncio-RankCrashed-words4",
        "killed in an exit handler-RankCrashed-words5",
        "base exception-USER:RuntimeError-words6",
    ]
)
def test_a_late_bad_ending_is_no_success_though_rank_0_has_returned(jobs, how, code, words):
    error = jobs.start(end, ElasticTorch(nproc_per_node=2, max_restarts=0), {"how": how}).error()
    assert (error.code, error.recoverable) == (code, code == "RankCrashed")
    assert_headline(error, "rank 1 on pod", *words)
    assert len(error.message) < 60_000


@pytest.mark.exhaustive(except_for=["torch"])
def test_a_rank_that_returns_early_is_named(jobs, config):
    def train() -> float:
        gang = Gang()
        gang.sum()
        return 0.0 if gang.rank == 1 else gang.sum()

    job = jobs.start(train, config(nproc_per_node=2))
    error = job.error()
    assert error.message.startswith("rank 1 on pod")
    assert_headline(error, "returned from the task while other ranks still needed it")
    assert len(job.rounds()) == 1


@pytest.mark.slow
def test_what_ranks_leave_running_is_waited_for_unless_nothing_can_wake_it(jobs):
    def train() -> int:
        import concurrent.futures
        import queue

        def later(name):
            wait_for("told to go on")
            shared(name).touch()

        rank = own_rank()
        if rank == 0:
            threading.Thread(target=later, args=["thread"], name="uploader").start()
            globals()["pool"] = concurrent.futures.ThreadPoolExecutor()
            globals()["pool"].submit(int)
        if rank == 1:
            atexit.register(os._exit, 3)
            atexit.register(later, "exit handler")
        if rank == 2:
            raise IgnoreOutputs("as in Flyte's own Horovod example")
        if rank == 3:
            threading.Thread(target=queue.Queue().get, name="consumer").start()
        return "only rank 0's value is converted" if rank else 7

    job = jobs.start(train, ElasticTorch(nproc_per_node=4, timeouts=Timeouts(shutdown=2)))
    job.wait_for_log("rank 0 has returned from the task, and waits for its thread 'uploader'")
    (jobs.shared / "told to go on").touch()
    assert job.result() == 7
    assert (jobs.shared / "thread").exists() and (jobs.shared / "exit handler").exists()
    assert "rank 3 does not wait for its thread 'consumer'" in job.logs()
    job.assert_nothing_left()


@pytest.mark.parametrize("left", ["its thread 'uploader'", "its exit handlers"])
@pytest.mark.slow
def test_what_has_to_be_killed_after_the_return_fails_the_task_by_name(jobs, left):
    def train(left: str) -> int:
        def upload():
            time.sleep(600)

        count_run()
        if own_rank() == 1:
            threading.Thread(target=upload, name="uploader").start() if "thread" in left else atexit.register(upload)
        return 1

    error = jobs.start(train, ElasticTorch(nproc_per_node=2, timeouts=Timeouts(idle=4)), {"left": left}).error()
    assert error.code == "RankHung"
    assert_headline(error, "rank 1 on pod", f"killed while it waited for {left}", "in upload: time.sleep(600)")
    assert (jobs.shared / "runs-1").read_text() == "."


@needs_root
@pytest.mark.slow
def test_a_full_disk_changes_no_limit_and_no_class_and_is_mentioned(jobs):
    def train() -> None:
        import contextlib
        import tempfile

        run = count_run()
        with contextlib.suppress(OSError), open(os.path.join(tempfile.gettempdir(), f"cache-{run}"), "wb") as file:
            file.write(bytes(128 << 20))
        if run == 0:
            with slow_section("a/b 100%", timeout=2):
                time.sleep(600)
        raise FlyteRecoverableException(f"shard {6 * 7} of " + os.fsdecode(b"caf\xe9"))

    # The pod's own /dev/shm is small.
    config = ElasticTorch(max_restarts=1, increase_shared_mem=False)
    error = jobs.start(train, config, env={"TMPDIR": "/dev/shm"}).error()
    assert (error.code, error.recoverable) == ("USER:Recoverable", True)
    assert_headline(error, "shard 42 of caf")
    assert "The disk is full at /dev/shm in pod" in error.message
    assert "The limit of slow_section('a/b 100%') on rank 0 is 2 s" in error.message


def test_a_module_that_cannot_be_imported(jobs):
    def train() -> None:
        pass

    preamble = "import os\nif os.environ.get('RANK') == '1':\n    import not_in_this_image"
    error = jobs.start(train, ElasticTorch(nproc_per_node=2), preamble=preamble).error()
    assert (error.code, error.recoverable) == ("USER:RuntimeError", False)
    assert_headline(error, "rank 1", "ModuleNotFoundError", "in <module>: import not_in_this_image")


def test_an_output_of_the_wrong_type_is_a_system_error_as_in_a_plain_task(jobs):
    def train() -> int:
        return "seven"

    error = jobs.start(train, ElasticTorch(nproc_per_node=2)).error()
    assert (error.code, error.recoverable, error.origin) == ("SYSTEM", False, "system")
    assert_headline(error, "rank 0", "Failed to convert outputs")


@pytest.mark.slow
def test_a_recoverable_error_restarts_in_place_and_then_costs_a_retry(jobs):
    def train() -> int:
        run = count_run()
        Gang().sum()
        if own_rank() == 1 and run < 3:
            raise FlyteRecoverableException("the data server is busy")
        return run

    job = jobs.start(train, ElasticTorch(nproc_per_node=2), retries=1)
    assert job.result() == 3
    first, _ = job.outcome().attempts
    assert (first.error.code, first.error.recoverable, first.error.origin) == ("USER:Recoverable", True, "user")
    assert "the same failure came twice" in first.error.message
    assert job.files(0) == {"error.pb"}


def test_without_horovod_one_line_names_the_install_command(jobs):
    def train() -> None:
        pass

    (jobs.shared / "sitecustomize.py").write_text("import sys; sys.modules['horovod'] = None")
    error = jobs.start(train, SafeHorovod(nnodes=2), env={"PYTHONPATH": str(jobs.shared)}).error()
    (line,) = error.message.splitlines()
    assert "flyte-multigpu install-horovod" in line
    assert not error.recoverable


def test_a_bad_platform_variable_fails_the_task_and_a_misspelt_one_warns(jobs):
    variables = {
        "FLYTE_MULTIGPU_TIMEOUT_HANG": "soon",
        "FLYTE_MULTIGPU_MAX_RESTART": "1",
        "FLYTE_FAIL_ON_ERROR": "true",
    }
    job = jobs.start(end, ElasticTorch(), {"how": ""}, env=variables)
    job.outcome()
    assert "FLYTE_MULTIGPU_TIMEOUT_HANG: 'soon' is not a duration" in job.logs()
    assert "Did you mean FLYTE_MULTIGPU_MAX_RESTARTS?" in job.logs()
    assert (job.files(), job.pod().exit_codes) == ({"error.pb"}, [1])


def test_with_the_backend_plugin_off_the_task_fails_at_once(jobs):
    jobs.cluster_options["plugins"] = ()
    error = jobs.start(end, SafeHorovod(nnodes=2), {"how": ""}).error()
    assert (error.code, error.recoverable) == ("SetupError", False)
    assert_headline(error, "`pytorch` backend plugin", "enabled-plugins")


def test_a_storage_fault_after_the_function_has_returned_can_be_retried(jobs):
    def train() -> str:
        from flytekitplugins.multigpu.storage import blobs

        blobs.write = None
        return "offloaded" * 300_000

    error = jobs.start(train, ElasticTorch()).error()
    assert (error.code, error.recoverable, error.origin) == ("SYSTEM", True, "system")
