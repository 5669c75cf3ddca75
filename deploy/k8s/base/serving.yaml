apiVersion: apps/v1
kind: Deployment
metadata:
  name: serving
spec:
  replicas: 2
  selector:
    matchLabels: {app: serving}
  template:
    metadata:
      labels: {app: serving}
    spec:
      automountServiceAccountToken: false
      # The sidecar's uid, so that it can empty the folders that the server makes in the spool.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serving
          image: docker.io/tensorflow/serving:2.19.0
          args:
            - --monitoring_config_file=/etc/serving/monitoring.config
            - --grpc_max_threads=64 # It rejects calls past these, and a capture takes one. The default is 4 for each CPU.
          env:
            - {name: MODEL_NAME, value: model} # Served from /models/model/VERSION/.
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          readinessProbe:
            httpGet: {path: /v1/models/model, port: rest}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "1", memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: monitoring, mountPath: /etc/serving, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: monitoring
          configMap: {name: serving-monitoring}
---
# Turns on the metrics page that a latency trigger reads.
apiVersion: v1
kind: ConfigMap
metadata:
  name: serving-monitoring
data:
  monitoring.config: |
    prometheus_config { enable: true }
---
apiVersion: v1
kind: Service
metadata:
  name: serving
spec:
  selector: {app: serving}
  ports:
    - {name: grpc, port: 8500}
    - {name: rest, port: 8501}
