# As network-policy.yaml, for the pods of JobSets.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: flyte-multigpu-jobsets
spec:
  podSelector:
    matchExpressions:
      - {key: jobset.sigs.k8s.io/jobset-name, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: jobset.sigs.k8s.io/jobset-name, operator: Exists}
