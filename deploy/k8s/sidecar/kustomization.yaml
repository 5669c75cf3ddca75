# Adds the sidecar to the Deployment that patch.yaml names.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
