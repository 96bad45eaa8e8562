# One gate beside each engine, and nginx in front. Needs Kubernetes 1.30 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../balancer
  - engines.yaml
  - balancer.yaml
configMapGenerator:
  - name: kvgate
    files:
      - kvgate.yaml
  - name: kvgate-balancer
    behavior: merge
    files:
      - gates.conf
images:
  # Build the Dockerfile, push the image, and give its name here as newName.
  - name: kvgate
    newTag: 0.1.0
