# Lets ../../kubernetes use this same script.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: kvgate-router
    files:
      - start
