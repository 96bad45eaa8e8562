# Lets ../../kubernetes use these same files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: kvgate-envoy
    files:
      - pair.yaml
      - sidecars.yaml
