apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../config, rayjob.yaml]
configurations: [references.yaml]
# Point this at the image that you built from infra/Dockerfile.
images:
  - {name: rolleval-gpu, newName: rolleval, newTag: 0.1.0-gpu}
