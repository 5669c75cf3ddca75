apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: profsync
spec:
  selector:
    matchLabels: {profsync/sidecar: "true"}
  podMetricsEndpoints:
    - port: profsync
      path: /metrics # It needs no token.
      interval: 30s
