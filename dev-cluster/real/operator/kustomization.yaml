# The Kubeflow training operator:  kubectl apply --server-side --kustomize dev-cluster/real/operator
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - https://github.com/kubeflow/training-operator//manifests/overlays/standalone?ref=v1.9.0&timeout=300s
patches:
  # Every MPIJob's launcher pulls this image, whose default tag is `latest`. This is the operator's own tag.
  - target: {kind: Deployment, name: training-operator}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args
        value: [--mpi-kubectl-delivery-image=kubeflow/kubectl-delivery:v1-5170a36]
