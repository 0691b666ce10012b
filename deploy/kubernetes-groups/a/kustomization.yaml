# Ad servers ask about these accounts at segmentd-a.segmentd:50051.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../replicas]
nameSuffix: -a
labels:
  - pairs: {segmentd-group: a}
    includeSelectors: true
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --accounts=12345,23456
