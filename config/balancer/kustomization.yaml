# Lets ../kubernetes use this same nginx.conf.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: kvgate-balancer
    files:
      - nginx.conf
