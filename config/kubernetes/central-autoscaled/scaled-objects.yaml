# The active gate's ratio is over all of a model's engines, and the standby's is 0. So the higher is
# taken, and pods = ready pods * ratio / threshold. The steps are small, as an engine takes minutes to load.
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
      metricType: Value
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(avg_over_time(kvgate_model_demand_ratio{model="Qwen/Qwen2.5-7B-Instruct"}[2m]))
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
      metricType: Value
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(avg_over_time(kvgate_model_demand_ratio{model="Qwen/Qwen2.5-Coder-7B-Instruct"}[2m]))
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
