# The loader, and what all groups share.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../kubernetes]
patches:
  - target: {name: segmentd-replica, kind: Deployment|PodDisruptionBudget|HorizontalPodAutoscaler}
    patch: "{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}"
  - target: {name: segmentd, kind: Service}
    patch: "{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}"
