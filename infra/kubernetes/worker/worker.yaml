# This worker starts a GPU Job for each part.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rolleval-worker
spec:
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: rolleval-worker}}
  template:
    metadata: {labels: {app.kubernetes.io/name: rolleval-worker}}
    spec:
      serviceAccountName: rolleval-worker
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: rolleval-api
          command: [prefect]
          args: [worker, start, --pool, kubernetes, --type, kubernetes, --install-policy, never, --with-healthcheck]
          env:
            - {name: PREFECT_API_URL, valueFrom: {secretKeyRef: {name: rolleval, key: PREFECT_API_URL}}}
            - {name: PREFECT_API_AUTH_STRING, valueFrom: {secretKeyRef: {name: rolleval, key: PREFECT_API_AUTH_STRING}}}
            # Otherwise the worker would write the password into every Job.
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: rolleval}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY, value: PREFECT_API_AUTH_STRING}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES, value: rolleval}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_CLUSTER_UID, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: DO_NOT_TRACK, value: "1"}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1Gi}
          startupProbe: {httpGet: {path: /health, port: 8080}, failureThreshold: 30}
          livenessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 30}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
