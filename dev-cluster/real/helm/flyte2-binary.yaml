# For Flyte 2's flyte-binary chart, v2.0.43. Pass it after your own values.
# Helm replaces lists: copy into these any rules that your own values have.
rbac:
  extraRules:
    - apiGroups: [kubeflow.org]
      resources: [pytorchjobs]
      verbs: [create, delete, get, list, patch, update, watch]
    - apiGroups: [jobset.x-k8s.io]
      resources: [jobsets]
      verbs: [create, delete, get, list, patch, update, watch]

configuration:
  inline:
    plugins:
      k8s:
        default-pod-template-name: flyte-multigpu
