# The server's requests equal its limits, so the sidecar's must too, or the pod would no longer be Guaranteed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serving
spec:
  template:
    spec:
      initContainers:
        - name: profsync
          resources:
            requests: {cpu: 250m, memory: 384Mi}
