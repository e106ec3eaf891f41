# pool = "kubernetes" in a watch file, and: rolleval deploy WATCH_FILE --image YOUR_GPU_IMAGE
# Each flow run is a Job with a GPU. To change more than the image, copy this file to kubernetes.yaml beside the watch file.
type: kubernetes
description: rolleval's parts, as Kubernetes Jobs with a GPU each.
watch_file: /config/watch.toml
job_configuration:
  namespace: rolleval
  # A part may have to wait for the GPU of another.
  pod_watch_timeout_seconds: 86400
  job_manifest:
    apiVersion: batch/v1
    kind: Job
    metadata: {generateName: rolleval-}
    spec:
      # Prefect schedules an evicted run again.
      backoffLimit: 0
      ttlSecondsAfterFinished: 3600
      template:
        spec:
          # Prefect requires these two here.
          parallelism: 1
          completions: 1
          restartPolicy: Never
          terminationGracePeriodSeconds: 60
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: prefect-job
              image: rolleval:0.1.0-gpu
              command: [prefect]
              args: [flow-run, execute]
              envFrom: [{secretRef: {name: rolleval}}]
              resources:
                requests: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
                limits: {memory: 32Gi, nvidia.com/gpu: 1}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: config, mountPath: /config, readOnly: true}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - {name: config, configMap: {name: rolleval-watch}}
            - {name: shared-memory, emptyDir: {medium: Memory}}
