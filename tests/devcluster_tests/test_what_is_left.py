"""The check that follows every job can fail."""

from flyteidl.core.tasks_pb2 import TaskTemplate

from harness import Job, needs_root


@needs_root
def test_a_process_a_folder_a_lock_and_shared_memory_are_all_seen(cluster):
    script = """
        cd $TMPDIR; mkdir flyte-multigpu-abcd_123 flyte-multigpu-logs-100 flyte-multigpu-bundles-v1
        touch flyte-multigpu-bundles-v1/a.lock flyte-multigpu-bundles-v1/a.bundle /dev/shm/torch_1 /dev/shm/users
        sleep 1000 &
        until grep -q ^sleep /proc/$!/cmdline; do :; done
    """
    container = {"args": ["sh", "-c", script, "flyte-multigpu"]}
    run = cluster.start(TaskTemplate(id={"name": "untidy"}, type="python-task", container=container))
    run.wait()
    left = [each.partition(" left ")[2].rpartition("/")[2] for each in Job(cluster, None, run, None).left_behind()]
    assert left == ["sleep 1000", "flyte-multigpu-abcd_123", "a.lock", "torch_1"]
