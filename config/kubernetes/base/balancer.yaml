apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvgate-balancer
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: kvgate-balancer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvgate-balancer
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150 # the image stops on SIGQUIT, which lets streams finish
      containers:
        - name: nginx
          image: nginxinc/nginx-unprivileged:1.28.0-alpine
          command: [nginx, -e, stderr, -p, /tmp, -c, /etc/kvgate-balancer/nginx.conf]
          ports:
            - { name: api, containerPort: 8000 }
          readinessProbe:
            tcpSocket: { port: api }
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: config, mountPath: /etc/kvgate-balancer, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: kvgate-balancer } }
        - { name: tmp, emptyDir: {} }
---
# Clients use http://kvgate:8000/v1.
apiVersion: v1
kind: Service
metadata:
  name: kvgate
spec:
  selector:
    app.kubernetes.io/name: kvgate-balancer
  ports:
    - { name: api, port: 8000, targetPort: api }
