{{/* What the pair's pods and the sidecars' pods have in common. */}}

{{/* The gate's config file: gate.config, and what follows from the other values. */}}
{{- define "kvgate.config" -}}
{{- $server := dict "host" "0.0.0.0" "port" 8080 "admin_host" "0.0.0.0" "admin_port" 8081 }}
{{- $_ := set $server "workers" .Values.gate.cpus }}
{{- $_ := set $server "shutdown_timeout_s" .Values.shutdownTimeoutSeconds }}
{{- $config := .Values.gate.config | default dict | deepCopy }}
{{- range $key := keys $server | concat (list "tls_cert_file" "tls_key_file") }}
  {{- if hasKey ($config.server | default dict) $key }}
    {{- fail (printf "gate.config.server.%s is up to the chart. Use gate.cpus for workers, shutdownTimeoutSeconds for the timeout, and your Gateway for TLS." $key) }}
  {{- end }}
{{- end }}
{{- $backends := $config.backends | default list }}
{{- if eq .Values.layout "sidecars" }}
  {{- $backends = list "http://127.0.0.1:8000" }}
  {{- $_ := set $server "engine_metrics" true }}
{{- else }}
  {{- range .Values.models }}
    {{- $backends = append $backends (printf "dns+http://%s-engine-%s:8000" $.Release.Name .name) }}
  {{- end }}
{{- end }}
{{- $ours := dict "backends" $backends "server" $server }}
{{- if .Values.limitStore.enabled }}
  {{- $_ := set $ours "limits" (dict "store" (printf "redis://%s-limits:6379" .Release.Name)) }}
{{- end }}
{{- mergeOverwrite $config $ours | toYaml }}
{{- end }}

{{- define "kvgate.gateMetadata" -}}
labels: {{ include "kvgate.labels" (list . "gate") }}
annotations:
  checksum/config: {{ include "kvgate.config" . | sha256sum | quote }} # so that a change rolls out
  prometheus.io/scrape: "true"
  prometheus.io/port: "8081"
{{- end }}

{{- define "kvgate.gateContainer" -}}
{{- $gate := .Values.gate }}
{{- $memoryMiB := add (mul $gate.memoryGiB 1024) (mul $gate.cpus 150) -}}
name: gate
image: {{ required "gate.image is missing. Build the Dockerfile, push the image, and name it there." $gate.image | quote }}
args: [serve, --config, /etc/kvgate/kvgate.yaml]
env: {{ toJson $gate.env }}
envFrom: {{ toJson $gate.envFrom }}
ports:
  - { name: api, containerPort: 8080 }
  - { name: admin, containerPort: 8081 }
readinessProbe: # true once an engine can serve; a full pool is still ready
  httpGet: { path: /ready, port: api }
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: { path: /health, port: api }
  periodSeconds: 10
  timeoutSeconds: 5
resources:
  requests: { cpu: {{ $gate.cpus | quote }}, memory: {{ $memoryMiB }}Mi }
  limits: { memory: {{ mul $memoryMiB 2 }}Mi }
{{ include "kvgate.securityContext" . }}
volumeMounts:
  - { name: config, mountPath: /etc/kvgate, readOnly: true }
  - { name: tmp, mountPath: /tmp }
  {{- if $gate.filesSecret }}
  - { name: files, mountPath: /etc/kvgate-files, readOnly: true }
  {{- end }}
{{- end }}

{{- define "kvgate.gateVolumes" -}}
- { name: config, configMap: { name: {{ .Release.Name }}-gate } }
- { name: tmp, emptyDir: {} }
{{- with .Values.gate.filesSecret }}
- { name: files, secret: { secretName: {{ quote . }} } }
{{- end }}
{{- end }}
