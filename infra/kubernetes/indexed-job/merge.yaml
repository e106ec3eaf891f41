apiVersion: batch/v1
kind: Job
metadata:
  name: rolleval-merge
spec:
  backoffLimit: 1
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: rolleval
          image: rolleval-api
          # A Job cannot depend on another, so this one watches the store, for up to a day.
          args: [merge, --config, /config/run.toml, --wait, "1440"]
          envFrom: [{secretRef: {name: rolleval}}]
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: config, mountPath: /config, readOnly: true}]
      volumes: [{name: config, configMap: {name: rolleval-run}}]
