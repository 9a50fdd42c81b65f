"""A PyTorchJob under Flyte 2. The operator is the same."""

import dataclasses

from devcluster.backend.job import failure_of
from devcluster.backend.kubeflow import PyTorchJob


class PyTorchJobOfFlyte2(PyTorchJob):
    def create_pod(self, short_name: str) -> None:
        """Only Flyte 1 tells a pod its worker's name, and asks for an error file from each."""
        spec = self.specs[short_name]
        self.specs[short_name] = dataclasses.replace(
            spec,
            env={name: value for name, value in spec.env.items() if name != "_F_DES"},
            field_env={name: path for name, path in spec.field_env.items() if name != "_F_WN"},
        )
        super().create_pod(short_name)

    def reconcile(self) -> bool:
        """A Failed worker 0 is judged as a lone pod. Flyte mostly looks too late to see one that is replaced."""
        first = self.attempt.pods["worker-0"]
        if first.phase == "Failed" and not self.replaces_failed_pods:
            raise failure_of(first)
        return super().reconcile()
