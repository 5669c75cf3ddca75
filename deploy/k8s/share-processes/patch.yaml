# The pod's containers then see each other's processes, and the server is no longer pid 1: an entry script that ignored
# SIGTERM now ends at once. docs/kubernetes/install.md has all that it changes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serving # yours
spec:
  template:
    metadata:
      annotations:
        profsync-added/share-process-namespace: "true" # So that `profsync inject --remove` undoes it.
    spec:
      shareProcessNamespace: true
