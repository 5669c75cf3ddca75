# TF Serving with the sidecar, TensorBoard and pruning. It has no logdir: apply one of the overlays.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - serving.yaml
  - profsync.yaml
  - tensorboard.yaml
  - prune.yaml
components:
  - ../sidecar
patches:
  - path: guaranteed.yaml
