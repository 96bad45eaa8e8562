# Pods = engines needed / threshold. The steps are small, as an engine takes minutes to load.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: engines-chat
spec:
  scaleTargetRef:
    name: engines-chat
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: avg_over_time(sum(kvgate_model_engines_needed{model="Qwen/Qwen2.5-7B-Instruct"})[2m:15s])
        threshold: "0.8"
        ignoreNullValues: "false"
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          policies:
            - { type: Pods, value: 2, periodSeconds: 300 }
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - { type: Pods, value: 1, periodSeconds: 300 }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: engines-code
spec:
  scaleTargetRef:
    name: engines-code
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: avg_over_time(sum(kvgate_model_engines_needed{model="Qwen/Qwen2.5-Coder-7B-Instruct"})[2m:15s])
        threshold: "0.8"
        ignoreNullValues: "false"
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          policies:
            - { type: Pods, value: 2, periodSeconds: 300 }
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - { type: Pods, value: 1, periodSeconds: 300 }
