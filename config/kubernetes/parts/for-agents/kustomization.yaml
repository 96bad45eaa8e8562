# The base's pods without nginx, set up for a router that keeps sessions in place.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
configMapGenerator:
  - name: kvgate
    behavior: replace
    files:
      - kvgate.yaml
patches:
  - patch: '{ $patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: { name: kvgate-balancer } }'
  - patch: '{ $patch: delete, apiVersion: v1, kind: ConfigMap, metadata: { name: kvgate-balancer } }'
