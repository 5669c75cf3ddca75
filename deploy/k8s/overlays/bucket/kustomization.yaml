# The logdir is a bucket. TensorBoard cannot read one, so its pod keeps a mirror.
# Credentials come from the pods' identity, or from a Secret named profsync-bucket.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: mirror.yaml
configMapGenerator:
  - name: profsync
    literals:
      - PROFSYNC_LOGDIR=s3://your-bucket/logs
