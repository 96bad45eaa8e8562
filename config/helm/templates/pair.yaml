{{- if eq .Values.layout "central" }}
{{- $labels := include "kvgate.labels" (list . "gate") }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-gate
spec:
  replicas: 2
  podManagementPolicy: Parallel # so that neither gate's start depends on the other
  serviceName: {{ .Release.Name }}-admin
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      {{- include "kvgate.gateMetadata" . | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named kvgate would set KVGATE_* variables
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds 15 }}
      {{- include "kvgate.spread" $labels | nindent 6 }}
      containers:
        - {{ include "kvgate.gateContainer" . | indent 10 | trim }}
          lifecycle:
            preStop: # Envoy has gone back to the new active gate before the standby stops
              sleep: { seconds: 5 }
      volumes:
        {{- include "kvgate.gateVolumes" . | nindent 8 }}
      {{- with .Values.gate.podSpec }}{{ toYaml . | nindent 6 }}{{ end }}
{{- /*
A rollout replaces the highest number first, and the active gate must go first. Each gate has a cluster IP,
so that no cache of DNS stands between Envoy and a new pod.
*/}}
{{- range $number, $role := list "standby" "active" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
spec:
  selector:
    statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-gate-{{ $number }}
  ports:
    - { name: api, port: 8080, targetPort: api }
{{- end }}
{{- end }}
