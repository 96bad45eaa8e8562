# One gate beside each engine, and Envoy in front, hashing on session headers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../parts/for-agents
  - ../parts/envoy
patches:
  - target: { kind: Service, name: kvgate }
    patch: |
      - { op: replace, path: /spec/selector, value: { app.kubernetes.io/name: kvgate-envoy } }
