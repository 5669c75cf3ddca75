apiVersion: apps/v1
kind: Deployment
metadata:
  name: serving
spec:
  template:
    spec:
      initContainers:
        - name: profsync
          volumeMounts:
            - {name: logs, mountPath: /logs}
      volumes:
        - name: logs
          persistentVolumeClaim: {claimName: profsync-logs}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorboard
spec:
  template:
    spec:
      volumes:
        - name: logs
          emptyDir: null
          persistentVolumeClaim: {claimName: profsync-logs}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: profsync-prune
spec:
  jobTemplate:
    spec:
      template:
        spec:
          containers:
            - name: profsync
              volumeMounts:
                - {name: logs, mountPath: /logs}
          volumes:
            - name: logs
              persistentVolumeClaim: {claimName: profsync-logs}
