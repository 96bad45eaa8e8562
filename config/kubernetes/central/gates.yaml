apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvgate
spec:
  replicas: 2
  podManagementPolicy: Parallel
  minReadySeconds: 5 # Envoy has gone back to the active gate before the standby is stopped
  serviceName: kvgate
  selector:
    matchLabels:
      app.kubernetes.io/name: kvgate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvgate
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8081"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named kvgate would set KVGATE_* variables
      terminationGracePeriodSeconds: 130
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app.kubernetes.io/name: kvgate } }
      containers:
        - name: gate
          image: kvgate
          args: [serve, --config, /etc/kvgate/kvgate.yaml]
          ports:
            - { name: api, containerPort: 8080 }
            - { name: admin, containerPort: 8081 }
          readinessProbe:
            httpGet: { path: /ready, port: api }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: api }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 4Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: config, mountPath: /etc/kvgate, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: kvgate } }
        - { name: tmp, emptyDir: {} }
---
# A rollout replaces the highest number first, and the active gate must go first. Each has a cluster IP,
# so that no cache of DNS stands between Envoy and a new pod.
apiVersion: v1
kind: Service
metadata:
  name: kvgate-active
spec:
  selector:
    statefulset.kubernetes.io/pod-name: kvgate-1
  ports:
    - { name: api, port: 8080, targetPort: api }
---
apiVersion: v1
kind: Service
metadata:
  name: kvgate-standby
spec:
  selector:
    statefulset.kubernetes.io/pod-name: kvgate-0
  ports:
    - { name: api, port: 8080, targetPort: api }
---
# Clients use http://kvgate:8000/v1.
apiVersion: v1
kind: Service
metadata:
  name: kvgate
spec:
  selector:
    app.kubernetes.io/name: kvgate-envoy
  ports:
    - { name: api, port: 8000, targetPort: api }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kvgate
---
# Nothing goes around the gates.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvgate-engines
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvgate-engine
  ingress:
    - from:
        - podSelector: { matchLabels: { app.kubernetes.io/name: kvgate } }
