# This worker runs the roll and the forms in its own pod, with no GPU. They plan, wait for the parts, and merge.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rolleval-roll-worker
spec:
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: rolleval-roll-worker}}
  template:
    metadata: {labels: {app.kubernetes.io/name: rolleval-roll-worker}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: rolleval-api
          command: [prefect]
          args: [worker, start, --pool, rolleval-rolling, --type, process, --with-healthcheck]
          envFrom: [{secretRef: {name: rolleval}}]
          env: [{name: DO_NOT_TRACK, value: "1"}]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          startupProbe: {httpGet: {path: /health, port: 8080}, failureThreshold: 30}
          livenessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 30}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: config, mountPath: /config, readOnly: true}]
      volumes: [{name: config, configMap: {name: rolleval-watch}}]
