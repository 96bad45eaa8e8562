{{/* What an engine has in both layouts. Each takes an entry of `models`, laid over `engine`,
with the keys that engines.yaml adds for the layout. */}}

{{- define "kvgate.engineContainer" -}}
name: vllm
image: {{ quote .image }}
args:
  - {{ quote .model }}
  - {{ printf "--served-model-name=%s" (.servedName | default .model) | quote }}
  - --host={{ .host }}
  - --port=8000
  - --tensor-parallel-size={{ .gpus }}
  {{- if .hostTierGiB }}
  - --kv-offloading-size={{ .hostTierGiB }}
  {{- end }}
  {{- if .drainSeconds }}
  - --shutdown-timeout={{ .drainSeconds }}
  {{- end }}
  {{- if .hasRenderRoutes }}
  - --enable-scale-out # vllm-router takes a prompt's token ids from the render routes
  {{- end }}
  {{- range .args }}
  - {{ kindIs "string" . | ternary . (toJson .) | quote }}
  {{- end }}
env: {{ prepend (.env | default list) (dict "name" "HOME" "value" "/home/vllm") | toJson }}
envFrom: {{ toJson .envFrom }}
resources:
  requests: { cpu: {{ quote .cpus }}, memory: {{ add .memoryGiB .hostTierGiB }}Gi }
  limits: { nvidia.com/gpu: {{ .gpus }} }
securityContext:
  runAsUser: 2000 # the image's own user, vllm
  runAsGroup: 0
  {{- include "kvgate.restricted" . | nindent 2 }}
volumeMounts:
  - { name: home, mountPath: /home/vllm }
  - { name: shared-memory, mountPath: /dev/shm }
{{- end }}

{{- define "kvgate.engineVolumes" -}}
- name: home
  {{- if .homeClaim }}
  persistentVolumeClaim: { claimName: {{ quote .homeClaim }} }
  {{- else }}
  emptyDir: {}
  {{- end }}
- name: shared-memory # vLLM keeps its host tier here
  emptyDir: { medium: Memory, sizeLimit: {{ add .memoryGiB .hostTierGiB }}Gi }
{{- end }}
