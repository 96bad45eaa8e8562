{{- if .Values.limitStore.enabled }}
{{- $labels := include "kvgate.labels" (list . "limits") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-limits
spec:
  replicas: 1 # while it is away, each gate keeps to the limits by itself
  strategy: { type: Recreate }
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ quote .Values.images.valkey }}
          # It saves nothing, since every count is stale within minutes.
          command: [valkey-server, --save, "", --protected-mode, "no"]
          ports:
            - { name: valkey, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: valkey }
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 512Mi }
          {{- include "kvgate.securityContext" . | nindent 10 }}
      {{- with .Values.gate.podSpec }}{{ toYaml . | nindent 6 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-limits
spec:
  selector: {{ $labels }}
  ports:
    - { name: valkey, port: 6379, targetPort: valkey }
---
{{ include "kvgate.onlyFromGates" (list . "limits") }}
{{- end }}
