apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorboard
spec:
  template:
    spec:
      initContainers:
        - name: mirror
          image: example.com/profsync:0.1.0
          restartPolicy: Always
          args: [sync, $(PROFSYNC_LOGDIR), /tmp/tensorboard, --watch]
          env:
            - {name: PROFSYNC_BUCKET_SECRET, value: /etc/profsync-bucket}
          envFrom:
            - configMapRef: {name: profsync}
            - secretRef: {name: profsync-bucket, optional: true}
          resources:
            requests: {cpu: 100m, memory: 384Mi}
            limits: {memory: 384Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: logs, mountPath: /tmp/tensorboard}
            - {name: scratch, mountPath: /scratch}
            - {name: bucket, mountPath: /etc/profsync-bucket, readOnly: true}
      volumes:
        - name: bucket
          secret: {secretName: profsync-bucket, optional: true}
