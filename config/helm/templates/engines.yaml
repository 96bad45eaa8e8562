{{- $hasSidecar := eq .Values.layout "sidecars" }}
{{- /* CoreDNS caches an answer for up to 30 s, and the gates ask every 2 s. */}}
{{- $dnsSeconds := 35 }}
{{- range .Values.models }}
{{- $engine := deepCopy $.Values.engine }}
{{- range $key, $value := . }}{{ $_ := set $engine $key $value }}{{ end }}
{{- $_ := set $engine "host" (ternary "127.0.0.1" "0.0.0.0" $hasSidecar) }}
{{- $_ := set $engine "hasRenderRoutes" (eq $.Values.router "vllm-router") }}
{{- $_ := set $engine "drainSeconds" (ternary 0 $.Values.shutdownTimeoutSeconds $hasSidecar) }}
{{- $name := print $.Release.Name (ternary "-pods" (print "-engine-" .name) $hasSidecar) }}
{{- $component := list $ (ternary "gate" (print "engine-" .name) $hasSidecar) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  {{- if not $.Values.keda.enabled }}
  replicas: {{ $engine.replicas }}
  {{- else if $running := lookup "apps/v1" "Deployment" $.Release.Namespace $name }}
  replicas: {{ $running.spec.replicas }} # leaving it out would scale to one when KEDA is turned on
  {{- end }}
  strategy:
    rollingUpdate: { maxSurge: {{ $engine.surge }}, maxUnavailable: {{ if $engine.surge }}0{{ else }}1{{ end }} }
  minReadySeconds: {{ $dnsSeconds }} # a new pod is in use before an old one stops
  progressDeadlineSeconds: 3600 # a large model takes long to download
  selector:
    matchLabels: {{ include "kvgate.labels" $component }}
  template:
    {{- if $hasSidecar }}
    metadata:
      {{- include "kvgate.gateMetadata" $ | nindent 6 }}
    spec:
      # As the native sidecar, the engine is stopped only after the gate has drained.
      initContainers:
        - {{ include "kvgate.engineContainer" $engine | indent 10 | trim }}
          restartPolicy: Always
      containers:
        - {{ include "kvgate.gateContainer" $ | indent 10 | trim }}
          lifecycle:
            preStop: # it keeps serving while the router learns that it is going
              sleep: { seconds: 10 }
    {{- else }}
    metadata:
      labels: {{ include "kvgate.labels" $component }}
    spec:
      containers:
        - {{ include "kvgate.engineContainer" $engine | indent 10 | trim }}
          readinessProbe:
            httpGet: { path: /health, port: 8000 }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # its address leaves the DNS; then, on SIGTERM, it finishes what the gate had sent
              sleep: { seconds: {{ $dnsSeconds }} }
    {{- end }}
      terminationGracePeriodSeconds: {{ add $dnsSeconds $.Values.shutdownTimeoutSeconds 25 }}
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named kvgate or vllm would set their variables
      volumes:
        {{- include "kvgate.engineVolumes" $engine | nindent 8 }}
        {{- if $hasSidecar }}{{ include "kvgate.gateVolumes" $ | nindent 8 }}{{ end }}
      {{- with $engine.podSpec }}{{ toYaml . | nindent 6 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  clusterIP: None # the name gives the address of each ready pod
  selector: {{ include "kvgate.labels" $component }}
  ports:
    - { name: api, port: {{ ternary 8080 8000 $hasSidecar }} }
{{- if not $hasSidecar }}
---
{{ include "kvgate.onlyFromGates" $component }}
---
{{ include "kvgate.disruptionBudget" $component }}
{{- end }}
{{- if $.Values.keda.enabled }}
---
{{ include "kvgate.scaledObject" (list $ $name $engine) }}
{{- end }}
{{- end }}
