apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorboard
spec:
  selector:
    matchLabels: {app: tensorboard}
  template:
    metadata:
      labels: {app: tensorboard}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tensorboard
          image: example.com/profsync-viewer:0.1.0
          # The Capture Profile button has the server write to this same path, which there is the spool.
          command: [tensorboard, --logdir=/tmp/tensorboard, --bind_all, --port=6006]
          ports:
            - {name: http, containerPort: 6006}
          readinessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: logs, mountPath: /tmp/tensorboard}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: logs, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tensorboard
spec:
  selector: {app: tensorboard}
  ports:
    - {name: http, port: 6006}
