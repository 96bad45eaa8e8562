{{- if ne .Values.router "none" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {{ include "kvgate.labels" (list . "router") }}
  ports:
    - { name: api, port: 8000, targetPort: api }
{{- end }}
{{- if .Values.httpRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ .Release.Name }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  hostnames: {{ toJson .Values.httpRoute.hostnames }}
  rules:
    - matches:
        {{- /* Outside /v1, vllm-router has routes that add and remove workers. */}}
        - path: { type: PathPrefix, value: {{ eq .Values.router "vllm-router" | ternary "/v1" "/" }} }
      backendRefs:
        - { name: {{ .Release.Name }}, port: 8000 }
      # These would bound a whole stream. 0s turns them off, and the gate bounds every wait and silence.
      timeouts: { request: 0s, backendRequest: 0s }
{{- end }}
