apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve
spec:
  strategy:
    # An extra pod would need a spare GPU, and the rollout would wait for one for ever.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: opserve
          env:
            # A GPU that cannot be used then fails the start, and is not quietly replaced by the CPU.
            - {name: OPSERVE_DEFAULT_DEVICE, value: cuda}
          resources:
            # The CUDA context and the pinned buffers take host memory too.
            requests: {memory: 6Gi}
            limits: {memory: 6Gi, nvidia.com/gpu: 1}
