apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../parts/engines
nameSuffix: -code
labels:
  - { pairs: { app.kubernetes.io/instance: code }, includeSelectors: true }
patches:
  - target: { kind: Deployment }
    patch: |
      - { op: replace, path: /spec/template/spec/containers/0/args/0, value: Qwen/Qwen2.5-Coder-7B-Instruct }
