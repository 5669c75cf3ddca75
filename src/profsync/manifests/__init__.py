"""Adding the sidecar to Kubernetes manifests, and taking it out again."""
