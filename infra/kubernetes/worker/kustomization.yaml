apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rolleval
resources: [access.yaml, roll-worker.yaml, worker.yaml]
# Point this at the image that you built from infra/Dockerfile.
images:
  - {name: rolleval-api, newName: rolleval, newTag: 0.1.0-api}
configMapGenerator:
  # The pool's Jobs mount it by this name.
  - {name: rolleval-watch, files: [watch.toml], options: {disableNameSuffixHash: true}}
