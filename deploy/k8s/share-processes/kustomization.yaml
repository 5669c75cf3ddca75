# Lets the sidecar read the server's own memory and CPU. List it after the sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
