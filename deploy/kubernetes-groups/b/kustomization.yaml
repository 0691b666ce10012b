# Ad servers ask about these accounts at segmentd-b.segmentd:50051.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../replicas]
nameSuffix: -b
labels:
  - pairs: {segmentd-group: b}
    includeSelectors: true
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --accounts=34567,liveramp/shoes
