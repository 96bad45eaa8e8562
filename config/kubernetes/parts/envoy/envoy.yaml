apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvgate-envoy
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: kvgate-envoy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvgate-envoy
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 190
      containers:
        - name: envoy
          image: envoyproxy/envoy:distroless-v1.40.2
          args: [--config-path, /etc/kvgate-envoy/sidecars.yaml, --concurrency, "2", --disable-hot-restart]
          ports:
            - { name: api, containerPort: 8000 }
          readinessProbe:
            tcpSocket: { port: api }
          lifecycle:
            preStop: # SIGTERM ends Envoy at once, so first let clients reconnect and their answers finish
              sleep: { seconds: 180 }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            runAsUser: 65532
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: config, mountPath: /etc/kvgate-envoy, readOnly: true }
      volumes:
        - { name: config, configMap: { name: kvgate-envoy } }
