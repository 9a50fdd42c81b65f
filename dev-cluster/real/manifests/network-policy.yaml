# Apply in each namespace that runs tasks. Pods of PyTorchJobs and MPIJobs then accept connections only from each other.
# No port is named: the agent, the rendezvous, Gloo and NCCL all take free ones.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: flyte-multigpu
spec:
  podSelector:
    matchExpressions:
      - key: training.kubeflow.org/operator-name
        operator: In
        values: [pytorchjob-controller, mpijob-controller]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - key: training.kubeflow.org/operator-name
                operator: In
                values: [pytorchjob-controller, mpijob-controller]
