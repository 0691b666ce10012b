# The replicas alone, which each group starts from.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../kubernetes]
patches:
  - target: {kind: Namespace|NetworkPolicy|ServiceAccount|StatefulSet}
    patch: "{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}"
  - target: {name: segmentd-loader, kind: Service}
    patch: "{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}"
