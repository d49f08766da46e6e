apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: opserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: opserve}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        # One thread moves all the bytes, so a pod with two CPUs can be full at 50%.
        target: {type: Utilization, averageUtilization: 40}
