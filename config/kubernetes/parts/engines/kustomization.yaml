# One model's engines for a central gate. Each user of this part gives it a name, a label and a model.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - engines.yaml
