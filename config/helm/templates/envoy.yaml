{{- if eq .Values.router "envoy" }}
{{- $labels := include "kvgate.labels" (list . "router") }}
{{- $file := printf "files/balancer/envoy/%s.yaml" (eq .Values.layout "central" | ternary "pair" "sidecars") }}
{{- $config := .Files.Get $file | replace "address: kvgate-" (printf "address: %s-" .Release.Name) }}
{{- $drainSeconds := add .Values.shutdownTimeoutSeconds 60 }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-envoy
data:
  envoy.yaml: |
    {{- $config | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-envoy
spec:
  replicas: 2
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $drainSeconds 10 }}
      {{- include "kvgate.spread" $labels | nindent 6 }}
      containers:
        - name: envoy
          image: {{ quote .Values.images.envoy }}
          args: [--config-path, /etc/kvgate-envoy/envoy.yaml, --concurrency, "2", --disable-hot-restart]
          ports:
            - { name: api, containerPort: 8000 }
          readinessProbe:
            tcpSocket: { port: api }
          lifecycle:
            preStop: # SIGTERM ends Envoy at once, so first let clients reconnect and their answers finish
              sleep: { seconds: {{ $drainSeconds }} }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
          {{- include "kvgate.securityContext" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /etc/kvgate-envoy, readOnly: true }
      volumes:
        - { name: config, configMap: { name: {{ .Release.Name }}-envoy } }
      {{- with .Values.gate.podSpec }}{{ toYaml . | nindent 6 }}{{ end }}
---
{{ include "kvgate.disruptionBudget" (list . "router") }}
{{- end }}
