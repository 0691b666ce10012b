# One loader and its replicas. Set the image, the two locations and segmentd.toml, then: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: segmentd

resources:
  - namespace.yaml
  - loader.yaml
  - replicas.yaml
  - network-policy.yaml

labels:
  - pairs:
      app.kubernetes.io/name: segmentd
    includeSelectors: true

images:
  - name: segmentd
    newName: registry.example.com/segmentd
    newTag: 0.2.0

configMapGenerator:
  - name: segmentd-locations
    literals:
      - INBOX=s3://example-partners/inbox
      - PUBLISHED=s3://example-segmentd/published
      - AWS_REGION=us-east-1

# The generated name follows the content, so a change of settings rolls the pods.
secretGenerator:
  - name: segmentd-settings
    files:
      - segmentd.toml
