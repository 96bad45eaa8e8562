{{- if eq .Values.router "vllm-router" }}
{{- $name := print .Release.Name "-vllm-router" }}
{{- $labels := include "kvgate.labels" (list . "router") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: 1 # each router knows only the prompts that it has sent, so two would scatter a session
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds 30 }}
      containers:
        - name: router
          image: {{ quote .Values.images.vllmRouter }}
          command: [sh, -c, {{ .Files.Get "files/balancer/vllm-router/start" | toJson }}, start]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port=8080
            - --selector
            {{- range $label, $value := include "kvgate.labels" (list . "gate") | fromJson }}
            - {{ $label }}={{ $value }}
            {{- end }}
          ports:
            - { name: api, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /readiness, port: api }
          livenessProbe:
            httpGet: { path: /liveness, port: api }
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          {{- include "kvgate.securityContext" . | nindent 10 }}
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
      {{- with .Values.gate.podSpec }}{{ toYaml . | nindent 6 }}{{ end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }} }
{{- end }}
