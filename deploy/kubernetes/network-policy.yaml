# Who may connect, by the labels on their namespaces. /metrics asks for no token, so only monitoring reaches it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: segmentd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: segmentd
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {segmentd-client: "true"}
      ports:
        - port: grpc
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: http
