# The Kubeflow training operator:  kubectl apply --server-side --kustomize dev-cluster/real/operator
# v1.8.1 is the oldest that can suspend these jobs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - https://github.com/kubeflow/trainer//manifests/overlays/standalone?ref=v1.9.4&timeout=300s
patches:
  # Every MPIJob's launcher pulls this image, whose default tag is `latest`. This is the operator's own tag.
  - target: {kind: Deployment, name: training-operator}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args
        value: [--mpi-kubectl-delivery-image=ghcr.io/kubeflow/training-v1/kubectl-delivery:v1-93c5489]
