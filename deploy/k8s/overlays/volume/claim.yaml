# Needs a storage class with ReadWriteMany and hard links or atomic rename, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: profsync-logs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
