apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: kvgate
spec:
  scaleTargetRef:
    name: kvgate
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    # The sum is the number of engines' worth of work that is asked for, refused work included.
    # Pods = sum / threshold, so this keeps a fifth of the capacity spare.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: avg_over_time(sum(kvgate_model_engines_needed{model="Qwen/Qwen2.5-7B-Instruct"})[2m:15s])
        threshold: "0.8"
        ignoreNullValues: "false"
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A new engine takes minutes to load, and a refusal is counted by each gate that was tried.
        scaleUp:
          policies:
            - { type: Pods, value: 2, periodSeconds: 300 }
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - { type: Pods, value: 1, periodSeconds: 300 }
