# One loader, and a group of replicas for each share of the accounts. The image, the locations and the settings are those
# of ../kubernetes. For another group, copy the folder a and list it here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [loader, a, b]
