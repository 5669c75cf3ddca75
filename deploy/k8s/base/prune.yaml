# One for the whole fleet. It spares runs labelled keep=true.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: profsync-prune
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 3600
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: profsync
              image: example.com/profsync:0.1.0
              args: [prune, $(PROFSYNC_LOGDIR), --older-than=30d]
              envFrom:
                - configMapRef: {name: profsync}
                - secretRef: {name: profsync-bucket, optional: true}
              resources:
                requests: {cpu: 250m, memory: 384Mi}
                limits: {memory: 384Mi}
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: scratch, mountPath: /scratch}
                - {name: bucket, mountPath: /etc/profsync-bucket, readOnly: true}
          volumes:
            - {name: scratch, emptyDir: {}}
            - name: bucket
              secret: {secretName: profsync-bucket, optional: true}
