# The base, scaled by demand. Needs KEDA, and a Prometheus that scrapes the gates.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base # or ../envoy, or ../vllm-router
  - scaled-object.yaml
