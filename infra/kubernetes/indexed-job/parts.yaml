apiVersion: batch/v1
kind: Job
metadata:
  name: rolleval-parts
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 5
  podFailurePolicy:
    rules:
      # A pre-empted pod has saved its answers, and its successor goes on from there.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      # Bad input does not get better by trying again.
      - action: FailIndex
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: rolleval
          image: rolleval-gpu
          args: [run, --config, /config/run.toml, --part, $(INDEX)/$(PARTS)]
          env:
            - name: INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - name: PARTS
              value: "1"
          envFrom: [{secretRef: {name: rolleval}}]
          resources:
            requests: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: rolleval-run}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
