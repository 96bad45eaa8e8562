# An active and a standby gate behind Envoy, in front of two models' engines. Needs Kubernetes 1.30 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../parts/envoy
  - gates.yaml
  # For another model, copy one of these folders, and add its Service to kvgate.yaml.
  - chat
  - code
configMapGenerator:
  - name: kvgate
    files:
      - kvgate.yaml
patches:
  - target: { kind: Deployment, name: kvgate-envoy }
    patch: |
      - { op: replace, path: /spec/template/spec/containers/0/args/1, value: /etc/kvgate-envoy/pair.yaml }
images:
  # Build the Dockerfile, push the image, and give its name here as newName.
  - name: kvgate
    newTag: 0.1.0
