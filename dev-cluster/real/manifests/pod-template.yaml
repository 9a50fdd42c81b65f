# Fleet defaults. Apply in Flyte's own namespace for all projects, or in a project's namespace for that one.
# Flyte lays it under every task's pod. Do not mount /dev/shm here: tasks bring their own, and Flyte refuses two.
apiVersion: v1
kind: PodTemplate
metadata:
  name: flyte-multigpu
template:
  spec:
    # At least FLYTE_MULTIGPU_TIMEOUT_SHUTDOWN and 5 s.
    terminationGracePeriodSeconds: 60
    containers:
      - name: primary
        image: replaced-by-the-task
        env:
          - name: FLYTE_MULTIGPU_TIMEOUT_SHUTDOWN
            value: 55s
          # So that an error names the machine, and not only the pod.
          - name: NODE_NAME
            valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          # With hostNetwork, a pod's host name is its node's.
          - name: POD_NAME
            valueFrom: {fieldRef: {fieldPath: metadata.name}}
