# The read-only copies that answer the ad server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: segmentd-replica
automountServiceAccountToken: false
---
# Headless, so that a gRPC client sees every ready replica and balances its calls among them.
apiVersion: v1
kind: Service
metadata:
  name: segmentd
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/component: replica
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: segmentd-replica
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # Longer than clients cache DNS answers, so that they know of a new replica before the next old one stops.
  minReadySeconds: 60
  selector:
    matchLabels:
      app.kubernetes.io/component: replica
  template:
    metadata:
      labels:
        app.kubernetes.io/component: replica
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: segmentd-replica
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
            - --follow=$(PUBLISHED)
            - --data=/var/lib/segmentd/data
            - --config=/etc/segmentd/segmentd.toml
            - --listen=0.0.0.0:50051
            - --http-listen=0.0.0.0:8080
          envFrom:
            - configMapRef: {name: segmentd-locations}
            # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, where the service account has no role.
            - secretRef: {name: segmentd-replica-aws, optional: true}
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
          lifecycle:
            # Keeps answering until its address has left DNS.
            preStop:
              sleep: {seconds: 30}
          resources:
            # Tables are mapped files, and count as memory. There are two of a dataset during a swap.
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
            limits: {memory: 8Gi}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: replica
      volumes:
        # It outlives a restart of the container, which can then serve while S3 is away, until --max-lag.
        - {name: data, emptyDir: {}}
        - {name: settings, secret: {secretName: segmentd-settings}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: segmentd-replica
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: replica
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: segmentd-replica
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: segmentd-replica}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 50}
