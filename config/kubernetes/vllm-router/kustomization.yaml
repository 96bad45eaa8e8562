# One gate beside each engine, and vllm-router in front, routing by what each has cached.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../parts/for-agents
  - ../../balancer/vllm-router
  - router.yaml
patches:
  - target: { kind: Service, name: kvgate }
    patch: |
      - { op: replace, path: /spec/selector, value: { app.kubernetes.io/name: kvgate-router } }
  # The router takes a prompt's token ids from vLLM's render routes.
  - target: { kind: Deployment, name: kvgate }
    patch: |
      - { op: add, path: /spec/template/spec/initContainers/0/args/-, value: --enable-scale-out }
