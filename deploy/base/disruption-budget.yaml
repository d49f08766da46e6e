apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: opserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: opserve}
