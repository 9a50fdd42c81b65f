# The PodTemplate alone, for ../shared-cache to build on. Apply this directory's files one by one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [pod-template.yaml]
