# The central pair, with each model scaled by its own demand. Needs KEDA, and a Prometheus that scrapes the gates.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../central
  - scaled-objects.yaml
