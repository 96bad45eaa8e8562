apiVersion: apps/v1
kind: Deployment
metadata:
  name: engines
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvgate-engine
  strategy:
    rollingUpdate:
      maxSurge: 1 # needs one spare GPU; without one, swap these two numbers
      maxUnavailable: 0
  minReadySeconds: 35 # until the cluster's DNS, which caches for up to 30 s, has shown it to the gates
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvgate-engine
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 180
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args: [MODEL, --port, "8000"]
          ports:
            - { name: api, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: api }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # its address leaves the DNS, and then it finishes what the gate had sent
              sleep: { seconds: 155 }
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
      volumes:
        - { name: models, emptyDir: {} } # a persistent volume saves each new pod the download
        - { name: shared-memory, emptyDir: { medium: Memory } }
---
apiVersion: v1
kind: Service
metadata:
  name: engines
spec:
  clusterIP: None # the name gives the address of each ready pod
  selector:
    app.kubernetes.io/name: kvgate-engine
  ports:
    - { name: api, port: 8000, targetPort: api }
