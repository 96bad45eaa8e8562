apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvgate
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvgate
  strategy:
    rollingUpdate:
      maxSurge: 1 # needs one spare GPU; without one, swap these two numbers
      maxUnavailable: 0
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
      terminationGracePeriodSeconds: 150 # preStop, then server.shutdown_timeout_s, then the engine
      # The engine is the native sidecar, so Kubernetes stops it only after the gate has drained.
      initContainers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          restartPolicy: Always
          # On loopback, nothing can go around the gate.
          args: [Qwen/Qwen2.5-7B-Instruct, --host, 127.0.0.1, --port, "8000"]
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { nvidia.com/gpu: 1 }
          env:
            - { name: HOME, value: /home/vllm }
          securityContext:
            runAsNonRoot: true
            runAsUser: 2000 # the image's own user, vllm
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: models, mountPath: /home/vllm }
            - { name: shared-memory, mountPath: /dev/shm }
      containers:
        - name: gate
          image: kvgate
          args: [serve, --config, /etc/kvgate/kvgate.yaml]
          ports:
            - { name: api, containerPort: 8080 }
            - { name: admin, containerPort: 8081 }
          readinessProbe: # true once the engine can serve; a full pool is still ready
            httpGet: { path: /ready, port: api }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: api }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # keep serving until the balancer has dropped this pod
              sleep: { seconds: 10 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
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
        - { name: models, emptyDir: {} } # a persistent volume saves each new pod the download
        - { name: shared-memory, emptyDir: { medium: Memory } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: kvgate-pods
spec:
  clusterIP: None # the balancer must see each pod, to try another
  selector:
    app.kubernetes.io/name: kvgate
  ports:
    - { name: api, port: 8080, targetPort: api }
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
