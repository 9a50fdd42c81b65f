# The PodTemplate, with a bundle cache that all pods of one namespace share:
#   kubectl apply --namespace PROJECT-DOMAIN --kustomize dev-cluster/real/shared-cache
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../manifests, claim.yaml]
patches:
  - target: {kind: PodTemplate, name: flyte-multigpu}
    patch: |
      - op: add
        path: /template/spec/securityContext
        # Lets a user that is not root write to the volume. Any other policy would spoil the entries at each mount.
        value: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      - op: add
        path: /template/spec/volumes
        value: [{name: flyte-multigpu-cache, persistentVolumeClaim: {claimName: flyte-multigpu-cache}}]
      - op: add
        path: /template/spec/containers/0/volumeMounts
        value: [{name: flyte-multigpu-cache, mountPath: /var/cache/flyte-multigpu}]
      - op: add
        path: /template/spec/containers/0/env/-
        value: {name: FLYTE_MULTIGPU_CACHE_DIR, value: /var/cache/flyte-multigpu}
