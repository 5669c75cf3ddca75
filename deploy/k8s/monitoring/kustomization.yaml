# Has the Prometheus Operator scrape every sidecar of the namespace, and alert on its troubles.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
  - rules.yaml
