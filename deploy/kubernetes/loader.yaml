# The one process that reads the inbox, takes writes and publishes. Lookups do not depend on it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: segmentd-loader
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: segmentd-loader
spec:
  clusterIP: None
  # Writers call this service. It takes writes, and its status is wanted most, while the first load is still under way.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: loader
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: segmentd-loader
spec:
  # A loader that starts takes over from the one before it, so two would keep stopping each other.
  replicas: 1
  # With the default policy, a pod that never becomes ready is never replaced by one with mended settings.
  podManagementPolicy: Parallel
  serviceName: segmentd-loader
  selector:
    matchLabels:
      app.kubernetes.io/component: loader
  template:
    metadata:
      labels:
        app.kubernetes.io/component: loader
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: segmentd-loader
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: segmentd
          image: segmentd
          args:
            - serve
            - --inbox=$(INBOX)
            - --publish=$(PUBLISHED)
            - --data=/var/lib/segmentd/data
            - --config=/etc/segmentd/segmentd.toml
            - --listen=0.0.0.0:50051
            - --http-listen=0.0.0.0:8080
          envFrom:
            - configMapRef: {name: segmentd-locations}
            # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, where the service account has no role.
            - secretRef: {name: segmentd-loader-aws, optional: true}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/segmentd}
            - {name: settings, mountPath: /etc/segmentd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
      volumes:
        - {name: settings, secret: {secretName: segmentd-settings}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
