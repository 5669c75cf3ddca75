# The logdir is a volume that the sidecars, TensorBoard and pruning all mount.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
  - claim.yaml
patches:
  - path: mounts.yaml
configMapGenerator:
  - name: profsync
    literals:
      - PROFSYNC_LOGDIR=/logs
