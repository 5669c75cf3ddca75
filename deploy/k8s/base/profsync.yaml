# Empty, so that no two clusters share a token. Until it has the key `token`, the sidecar ships but refuses every call.
apiVersion: v1
kind: Secret
metadata:
  name: profsync-token
---
# Headless, so that it gives the address of every pod.
# Named profsync, it would put PROFSYNC_PORT and PROFSYNC_SERVICE_* in every pod's environment.
apiVersion: v1
kind: Service
metadata:
  name: serving-profsync
spec:
  clusterIP: None
  selector: {app: serving}
  ports:
    - {name: grpc, port: 8500}
    - {name: profsync, port: 8510}
