# All that `profsync capture --pod` asks of Kubernetes. Bind it to those who are on call:
#
#   kubectl create rolebinding profsync-on-call --role=profsync-on-call --group=YOUR-GROUP
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: profsync-on-call
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  # kubectl uses get over WebSockets, and create over SPDY.
  - apiGroups: [""]
    resources: [pods/portforward, pods/exec]
    verbs: [get, create]
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [get]
  - apiGroups: [""]
    resources: [services]
    verbs: [get]
