"""An MPIJob: its launcher leads and hosts no rank. The operator never stamps one of ours as `Restarting`."""

from __future__ import annotations

from collections.abc import Mapping

from ...agent.cluster import Cluster, pod_names
from ...agent.identity import Identity
from .workers import not_in_a_job, worker_index


class MpiJob(Cluster):
    is_one_pod = False
    lead_index = -1

    def identify(self, environ: Mapping[str, str]) -> Identity:
        names, node = pod_names(environ), environ.get("NODE_NAME", "")
        if "OMPI_MCA_orte_default_hostfile" in environ and "-worker-" not in names[0]:
            return Identity(self.lead_index, names[0], node)
        for name in names:
            if (index := self.lead_index if name.endswith("-launcher") else worker_index(name)) is not None:
                return Identity(index, name, node)
        raise not_in_a_job("mpi", environ)

    def name_of(self, index: int, own: Identity) -> str:
        job = own.name.rpartition("-worker-")[0] if own.hosts_ranks else own.name.removesuffix("-launcher")
        return f"{job}-launcher" if index == self.lead_index else f"{job}-worker-{index}"

    def leaving_status(self, own: Identity) -> int:
        """Any Failed pod would fail the job, and only the launcher's clean exit ends it."""
        return 0 if own.hosts_ranks else super().leaving_status(own)
