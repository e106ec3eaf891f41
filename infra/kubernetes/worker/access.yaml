apiVersion: v1
kind: ServiceAccount
metadata: {name: rolleval-worker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: rolleval-worker}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, get, list, patch, watch]}
  - {apiGroups: [""], resources: [pods, pods/log, pods/status, events], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: rolleval-worker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rolleval-worker}
subjects: [{kind: ServiceAccount, name: rolleval-worker}]
