"""`outputs.pb` and `error.pb`, which both versions of Flyte read from the output prefix."""

from __future__ import annotations

import abc

from ...protocol.failure import Failure
from ...protocol.messages import Verdict
from ...protocol.workload import Workload
from ...storage import blobs, errors

_ERROR_FILE = "error.pb"


class FlyteWorkload(Workload):
    @abc.abstractmethod
    def error_document(self, failure: Failure, message: str) -> bytes: ...

    @abc.abstractmethod
    def message_in(self, document: bytes) -> str: ...

    def publish(self, output_prefix: str, verdict: Verdict, closing: str = "") -> None:
        # All survivors of a lost lead come here, and GCS takes one write a second to an object. So they read first.
        if verdict.failure:
            uri = blobs.join(output_prefix, _ERROR_FILE)
            stored = self.message_in(blobs.read_unless_refused(uri) or b"")
            if not (stored.startswith(verdict.failure.text()) and stored.endswith(closing)):
                blobs.write(
                    uri, self.error_document(verdict.failure, f"{verdict.failure.text()}\n\n{closing}".rstrip())
                )
            return
        uri = blobs.join(output_prefix, verdict.outputs.file_name if verdict.outputs else "")
        if verdict.outputs and blobs.read_unless_refused(uri) is None:
            if (data := blobs.read(verdict.outputs.uri)) is None:
                raise errors.Missing(f"the task's outputs are gone from {verdict.outputs.uri}")
            blobs.write(uri, data)
        self.withdraw(output_prefix)  # It would outrank the outputs.

    def withdraw(self, output_prefix: str) -> bool:
        if is_there := blobs.read_unless_refused(uri := blobs.join(output_prefix, _ERROR_FILE)) is not None:
            blobs.remove(uri)
        return is_there
