# Captures two pods every six hours, so that there is always a recent baseline to compare a slow run against.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: profsync-baseline
spec:
  schedule: "41 */6 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # Trying again would trace the pods that had succeeded, too.
      activeDeadlineSeconds: 600
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: profsync-capture
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: profsync
              image: example.com/profsync:0.1.0
              args: [capture, --selector=app=serving, --namespace=$(NAMESPACE), --sample=2, --label=reason=baseline]
              env:
                - name: NAMESPACE
                  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                - name: PROFSYNC_TOKEN
                  valueFrom: {secretKeyRef: {name: profsync-token, key: token}}
              resources:
                requests: {cpu: 250m, memory: 384Mi}
                limits: {memory: 384Mi}
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: scratch, mountPath: /scratch}
          volumes:
            - {name: scratch, emptyDir: {}}
