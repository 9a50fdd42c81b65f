"""The virtual job under Flyte 2, whose system retries start new pods on the same records, without end."""

import dataclasses

from flyteidl.core.errors_pb2 import ContainerError
from flyteidl.core.execution_pb2 import ExecutionError

from virtual_job import VERDICT, Job
from virtual_pod import Container


class Flyte2Job(Job):
    holds_retries = True
    launches = 1

    def _read_result(self):
        super()._read_result()
        if self.error and (self.error.kind, self.error.origin) == (ContainerError.RECOVERABLE, ExecutionError.SYSTEM):
            self.was_read = False
            self._launch_again()
        elif self.error:
            assert self.bucket.read(VERDICT)

    def _launch_again(self):
        self._delete_all()
        if not all(container.is_dead for container in self.everyone):  # Their names are needed.
            self.later(1, self._launch_again)
            return
        self.launches += 1
        assert self.launches < 60, "it is retried for ever"
        self.say(f"launch {self.launches}")
        self.has_ended = False
        for index in self.indexes:
            self._schedule(index)


class JobSetJob(Flyte2Job):
    """It ends when all pods have exited with 0, and starts all anew when one has failed."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.settings = dataclasses.replace(self.settings, job=dataclasses.replace(self.settings.job, layout="jobset"))
        self._succeeded = set()

    def exited(self, container, code):
        self.say(f"pod {container.index} exits with {code}")
        if self.pods.get(container.index) is not container or container.is_lost or self.has_ended:
            return
        if code or container.is_deleted:
            self._fail()
            return
        self._succeeded.add(container.index)
        if len(self._succeeded) == len(self.indexes):
            self.has_ended, self._succeeded = True, set()
            self.later(self.random.uniform(0.1, 10), self._read_result)

    def lose(self, container, replaced_after):
        container.is_lost = True
        container.kill()
        self.later(replaced_after, lambda: self.pods.get(container.index) is container and self._fail())

    def suspend(self, seconds):
        self._fail()

    def _fail(self):
        if not self.has_ended:
            self.has_ended, self._succeeded = True, set()
            self.pods = {index: pod for index, pod in self.pods.items() if isinstance(pod, Container)}
            self.later(self.random.uniform(0.1, 1), self._launch_again)
