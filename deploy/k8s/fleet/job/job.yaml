# Captures every ready pod once, into one run. Each pod's sidecar publishes to its own logdir.
apiVersion: batch/v1
kind: Job
metadata:
  name: profsync-capture
spec:
  backoffLimit: 0 # Trying again would trace the pods that had succeeded, too.
  activeDeadlineSeconds: 600
  ttlSecondsAfterFinished: 3600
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
          args: [capture, --selector=app=serving, --namespace=$(NAMESPACE), --duration=3s]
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
