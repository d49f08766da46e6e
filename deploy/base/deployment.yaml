apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve
spec:
  # No replica count: the autoscaler owns it, and each apply would reset it.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: opserve}
  template:
    metadata:
      labels: {app.kubernetes.io/name: opserve}
      annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: kernels}
    spec:
      # With links on, the Service named opserve would set OPSERVE_PORT=tcp://... in this container.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than OPSERVE_SHUTDOWN_DELAY plus OPSERVE_SHUTDOWN_TIMEOUT.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: opserve}
      volumes:
        # Compiled kernels, which outlast a restart of the container.
        - {name: kernels, emptyDir: {sizeLimit: 256Mi}}
      containers:
        - name: opserve
          image: opserve:cpu
          ports:
            - {name: http, containerPort: 8000}
          env:
            # Requests still arrive after SIGTERM, until every proxy has heard that the pod is leaving.
            - {name: OPSERVE_SHUTDOWN_DELAY, value: "10"}
            - {name: OPSERVE_SHUTDOWN_TIMEOUT, value: "25"}
            - name: OPSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: opserve, key: api-key}
          volumeMounts:
            - {name: kernels, mountPath: /var/cache/opserve}
          resources:
            # The CPU limit also sizes the thread pool. The memory holds the largest request that the defaults allow.
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
