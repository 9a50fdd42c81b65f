"""What registration has Kubernetes tell the pods of an MPIJob.

The names are our own, because a job is refused if it and the cluster's PodTemplate set the same variable.
"""

POD_NAME = "_FLYTE_MULTIGPU_POD_NAME"
POD_NAMESPACE = "_FLYTE_MULTIGPU_POD_NAMESPACE"
