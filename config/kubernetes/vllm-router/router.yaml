apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvgate-router
spec:
  replicas: 1 # each router knows only the prompts that it has sent, so two would scatter a session
  selector:
    matchLabels:
      app.kubernetes.io/name: kvgate-router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvgate-router
    spec:
      serviceAccountName: kvgate-router
      terminationGracePeriodSeconds: 150
      containers:
        - name: router
          image: vllm/vllm-router:v0.1.17
          command: [sh, /etc/kvgate-router/start]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8080
            - --selector=app.kubernetes.io/name=kvgate
          env:
            - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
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
          securityContext:
            runAsUser: 65532
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: config, mountPath: /etc/kvgate-router, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: kvgate-router } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kvgate-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvgate-router
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvgate-router
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvgate-router }
subjects:
  - { kind: ServiceAccount, name: kvgate-router }
