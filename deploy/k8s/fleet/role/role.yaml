# All that `profsync capture --selector` asks of Kubernetes. The sidecar asks nothing.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: profsync-capture
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: profsync-capture
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: profsync-capture
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: profsync-capture}
subjects:
  - {kind: ServiceAccount, name: profsync-capture}
