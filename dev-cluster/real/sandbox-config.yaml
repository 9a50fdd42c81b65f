# Written by flytekitplugins-multigpu's sandbox script, which replaces any file that starts with this line.
tasks:
  task-plugins:
    enabled-plugins: [container, sidecar, k8s-array, connector-service, echo, pytorch, mpi]
    default-for-task-types:
      container: container
      sidecar: sidecar
      container_array: k8s-array
      pytorch: pytorch
      mpi: mpi
plugins:
  k8s:
    default-pod-template-name: flyte-multigpu
