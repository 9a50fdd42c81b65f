# Name a storageClassName that offers ReadWriteMany and flock, unless the default one does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: flyte-multigpu-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      # FLYTE_MULTIGPU_CACHE_MAX_SIZE, and room for bundles that are being unpacked.
      storage: 20Gi
