"""What the pods of a Kubeflow job need beyond the task's own pod template."""

from __future__ import annotations

import copy

from flytekit import PodTemplate

from ..adapters.kubeflow import variables
from . import pod_needs

# With `hostNetwork` the host name is the node's, and Flyte tells only a PyTorchJob's pods their names.
_MPI_VARIABLES = {variables.POD_NAME: "metadata.name", variables.POD_NAMESPACE: "metadata.namespace"}


def template_for(layout: str, given: PodTemplate | None) -> PodTemplate:
    """What the task's author set stays. Call it only to serialize: the Kubernetes client is slow to import."""
    from kubernetes.client import V1Container, V1EnvVar, V1EnvVarSource, V1ObjectFieldSelector

    template = copy.deepcopy(given) or PodTemplate()
    pod_needs.keep_sidecar_out(template)
    if layout == "mpi":
        assert template.pod_spec is not None
        containers, name = template.pod_spec.containers, template.primary_container_name
        primary = next((each for each in containers if each.name == name), None) or V1Container(name=name)
        primary.env = [
            *(primary.env or ()),
            *(
                V1EnvVar(name=variable, value_from=V1EnvVarSource(field_ref=V1ObjectFieldSelector(field_path=path)))
                for variable, path in _MPI_VARIABLES.items()
            ),
        ]
        # The operator takes container 0 for the job's own.
        template.pod_spec.containers = [primary, *(each for each in containers if each.name != name)]
    return template
