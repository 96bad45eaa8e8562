apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-gate
data:
  kvgate.yaml: |
    {{- include "kvgate.config" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-admin
  labels: {{ include "kvgate.labels" (list . "admin") }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a gate that drains, or has lost its engines, still has metrics
  selector: {{ include "kvgate.labels" (list . "gate") }}
  ports:
    - { name: admin, port: 8081, targetPort: admin }
---
{{ include "kvgate.disruptionBudget" (list . "gate") }}
