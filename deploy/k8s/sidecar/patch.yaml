# Adds profsync to a Deployment, and changes nothing of the server but one mount. Needs Kubernetes 1.29 or later.
# Set the five values marked "yours", then:
#
#   kubectl patch deployment serving --patch-file deploy/k8s/sidecar/patch.yaml
#
# `profsync inject` is built with this very file, and works those values out for each workload.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serving # yours
spec:
  template:
    metadata:
      labels:
        profsync/sidecar: "true" # For the PodMonitor, and kubectl's --selector.
      annotations:
        # Or these emptyDirs could stop the Cluster Autoscaler from draining the node. Add any that you list already.
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: profsync-spool,profsync-scratch
    spec:
      containers:
        - name: &server serving # yours
          volumeMounts:
            - {name: profsync-spool, mountPath: /tmp/tensorboard}
      initContainers:
        # It has no probes: a sidecar counts towards Ready, so one that failed would take the server out of service.
        - name: profsync
          image: example.com/profsync:0.1.0 # yours
          restartPolicy: Always # A native sidecar, which outlives the server.
          args:
            - serve
            - --spool=/tmp/tensorboard
            - --host=localhost:8500 # yours
            - --listen=[::]:8510 # IPv4 too.
            - --token-file=/etc/profsync/token
            - --remove-shipped
            - --spool-cap=1GiB
            - --log-format=json
          env:
            - name: PROFSYNC_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # Captures and the spool are kept within these. Where the server has no limit, each is the node's size.
            - name: PROFSYNC_WORKER_MEMORY_LIMIT
              valueFrom: {resourceFieldRef: {containerName: *server, resource: limits.memory}}
            - name: PROFSYNC_WORKER_DISK_LIMIT
              valueFrom: {resourceFieldRef: {containerName: *server, resource: limits.ephemeral-storage}}
            # Read again after a failure, so that a Secret that comes late, or is mended, needs no restart.
            - {name: PROFSYNC_BUCKET_SECRET, value: /etc/profsync-bucket}
            - name: PROFSYNC_NOTIFY_URL
              valueFrom: {secretKeyRef: {name: profsync-notify, key: url, optional: true}}
          # All optional: the server does not start until its sidecar has.
          envFrom:
            - configMapRef: {name: profsync, optional: true}
            - secretRef: {name: profsync-bucket, optional: true}
          ports:
            - {name: profsync, containerPort: 8510}
          lifecycle:
            # SIGTERM comes only once the server is gone, with about 2 s left. This runs while it can still answer.
            preStop:
              exec: {command: [profsync, drain, --grace=20s]}
          resources:
            # Small, since an autoscaler counts them. A Guaranteed pod stays one only if they equal the limits.
            requests: {cpu: 10m, memory: 128Mi} # yours
            limits: {cpu: 250m, memory: 384Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: profsync-spool, mountPath: /tmp/tensorboard}
            - {name: profsync-scratch, mountPath: /scratch}
            - {name: profsync-token, mountPath: /etc/profsync, readOnly: true}
            - {name: profsync-bucket, mountPath: /etc/profsync-bucket, readOnly: true}
      volumes:
        # No sizeLimit, since passing it evicts the pod. --spool-cap bounds the spool instead.
        - {name: profsync-spool, emptyDir: {}}
        - {name: profsync-scratch, emptyDir: {}}
        - name: profsync-token
          secret: {secretName: profsync-token, optional: true}
        - name: profsync-bucket
          secret: {secretName: profsync-bucket, optional: true}
