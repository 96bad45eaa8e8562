{{/* Takes (list $ DEPLOYMENT ENGINE). */}}
{{- define "kvgate.scaledObject" -}}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- $engine := index . 2 }}
{{- $series := printf "model=%q" ($engine.servedName | default $engine.model) }}
{{- if $root.Values.monitoring.serviceMonitor }}
  {{- $series = printf `%s, namespace=%q, service="%s-admin"` $series $root.Release.Namespace $root.Release.Name }}
{{- end -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
spec:
  scaleTargetRef:
    name: {{ $name }}
  minReplicaCount: {{ $engine.replicas }}
  maxReplicaCount: {{ max $engine.replicas $engine.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "keda.prometheusUrl is missing." $root.Values.keda.prometheusUrl | quote }}
        query: {{ printf "avg_over_time(sum(kvgate_model_engines_needed{%s})[2m:15s])" $series | quote }}
        threshold: "0.8" # pods = engines needed / threshold, which keeps a fifth spare
        ignoreNullValues: "false" # with no figure, the count stays
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: # an engine takes minutes to load, and takes its cache with it when it goes
        scaleUp:
          policies:
            - { type: Pods, value: 2, periodSeconds: 300 }
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - { type: Pods, value: 1, periodSeconds: 300 }
{{- end }}
