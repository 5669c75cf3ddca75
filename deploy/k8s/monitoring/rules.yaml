# None of these means that serving is hurt. Each means that the next incident might leave no trace.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: profsync
spec:
  groups:
    - name: profsync
      rules:
        - alert: ProfsyncDown
          expr: up{container="profsync"} == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The sidecar of {{ $labels.pod }} does not answer
            description: Read its log, and check that a NetworkPolicy lets Prometheus reach its port.
        - alert: ProfsyncNotScanning
          expr: time() - profsync_last_scan_timestamp_seconds > 600
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The sidecar of {{ $labels.pod }} has stopped scanning its spool
            description: See whether the spool's volume hangs.
        - alert: ProfsyncShippingStuck
          expr: profsync_backlog_oldest_age_seconds > 900
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Traces on {{ $labels.pod }} wait for the logdir, and would be lost with the pod
            description: The sidecar's log says why. Check the logdir's credentials and free space.
        - alert: ProfsyncSpoolFull
          expr: profsync_spool_bytes / profsync_spool_cap_bytes >= 0.9
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The spool of {{ $labels.pod }} is nearly full, so captures are refused
            description: Mend the logdir if shipping is stuck, or raise --spool-cap.
        - alert: ProfsyncDroppedTraces
          expr: increase(profsync_dropped_files_total[30m]) > 0
          labels: {severity: warning}
          annotations:
            summary: The sidecar of {{ $labels.pod }} dropped files to keep within its cap
            description: Its log names them. Take shorter captures, or raise --spool-cap.
        - alert: ProfsyncCapturesFailing
          expr: |
            increase(profsync_captures_total{outcome="failed"}[1h]) > 1.5
            unless ignoring (outcome) increase(profsync_captures_total{outcome="succeeded"}[1h]) > 0
          labels: {severity: warning}
          annotations:
            summary: Several captures on {{ $labels.pod }} have failed, and none has succeeded
            description: The sidecar's log has each cause, with its fix.
        - alert: ProfsyncTriggerBlind
          expr: profsync_trigger_state{state=~"no_metrics|blocked"} == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The trigger of {{ $labels.pod }} cannot fire, being in the state {{ $labels.state }}
            description: Check the server's metrics page for no_metrics, and the logdir and the spool for blocked.
        - alert: ProfsyncNotificationLost
          expr: increase(profsync_notifications_total{outcome="failed"}[30m]) > 0
          labels: {severity: warning}
          annotations:
            summary: The trigger of {{ $labels.pod }} fired, and its message was not delivered
            description: The sidecar's log names the run, and the webhook's answer.
