# Lets an MPIJob's workers remove a launcher whose node is lost. Without it, such an execution waits for a person.
# Apply in each namespace that runs HorovodJobs, and name the service account that those tasks run as.
# Kubernetes cannot narrow this to one job: any code under that account can then read and delete the namespace's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flyte-multigpu-lost-launcher
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flyte-multigpu-lost-launcher
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: flyte-multigpu-lost-launcher
subjects:
  - kind: ServiceAccount
    name: default
