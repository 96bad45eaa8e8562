{{/* The labels of one component, which are also its selector. Takes (list $ COMPONENT). */}}
{{- define "kvgate.labels" -}}
{{ dict "app.kubernetes.io/name" "kvgate" "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/component" (last .) | toJson }}
{{- end }}

{{/* The fields of a container's securityContext that the restricted pod security level asks for. */}}
{{- define "kvgate.restricted" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
capabilities: { drop: [ALL] }
seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* The securityContext of every container but vLLM's. */}}
{{- define "kvgate.securityContext" -}}
securityContext:
  runAsUser: 65532
  readOnlyRootFilesystem: true
  {{- include "kvgate.restricted" . | nindent 2 }}
{{- end }}

{{/* Puts a component's pods on different nodes. Takes its labels. */}}
{{- define "kvgate.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: { matchLabels: {{ . }} }
{{- end }}

{{/* Lets a drain of nodes take one of a component's pods at a time. Takes (list $ COMPONENT). */}}
{{- define "kvgate.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ (first .).Release.Name }}-{{ last . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "kvgate.labels" . }}
{{- end }}

{{/* Lets only the gates reach a component. Takes (list $ COMPONENT). */}}
{{- define "kvgate.onlyFromGates" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ (first .).Release.Name }}-{{ last . }}
spec:
  podSelector:
    matchLabels: {{ include "kvgate.labels" . }}
  ingress:
    - from:
        - podSelector: { matchLabels: {{ include "kvgate.labels" (list (first .) "gate") }} }
{{- end }}
