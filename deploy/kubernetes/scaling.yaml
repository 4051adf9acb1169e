# Needs an adapter that gives Kubernetes the metric: see docs/operations.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pipeflow
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pipeflow}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Pods
      pods:
        metric:
          name: pipeflow_calls_active
        # Well under --max-calls, so that there is room while new pods start.
        target: {type: AverageValue, averageValue: "60"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pipeflow
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: pipeflow
