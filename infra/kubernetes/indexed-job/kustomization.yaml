apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../config, parts.yaml, merge.yaml]
# Point these at the images that you built from infra/Dockerfile.
images:
  - {name: rolleval-gpu, newName: rolleval, newTag: 0.1.0-gpu}
  - {name: rolleval-api, newName: rolleval, newTag: 0.1.0-api}
# `completions` in parts.yaml is the one place that sets the number of parts.
replacements:
  - source: {kind: Job, name: rolleval-parts, fieldPath: spec.completions}
    targets:
      - select: {kind: Job, name: rolleval-parts}
        fieldPaths: ["spec.template.spec.containers.[name=rolleval].env.[name=PARTS].value"]
