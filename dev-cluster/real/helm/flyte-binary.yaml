# For the flyte-binary chart, v1.16.8. Pass it after your own values.
# Helm replaces lists: copy into these any plugins, rules and variables that your own values have.
enabled_plugins:
  tasks:
    task-plugins:
      enabled-plugins: [container, sidecar, k8s-array, connector-service, echo, pytorch, mpi]
      default-for-task-types:
        pytorch: pytorch
        mpi: mpi

rbac:
  extraRules:
    - apiGroups: [kubeflow.org]
      resources: [pytorchjobs, mpijobs]
      verbs: [create, delete, get, list, patch, update, watch]

configuration:
  inline:
    # All system failures of a task share these retries, such as a lost node with no spare. Flyte's default is 3.
    propeller:
      node-config: {max-node-retries-system-failures: 10}
    # Flyte refuses a task that asks for more. Set these to your largest node.
    task_resources:
      limits: {cpu: 192, memory: 2Ti, gpu: 8}
    plugins:
      k8s:
        default-pod-template-name: flyte-multigpu
        # For the first days of a roll-out. These come last in a pod's environment, so that no task can undo them.
        # default-env-vars:
        #   - FLYTE_MULTIGPU_FORCE_REPORT_ONLY: "true"
