apiVersion: apps/v1
kind: Deployment
metadata:
  name: pipeflow
spec:
  # No replicas: the autoscaler sets them, and applying this again would undo its work.
  selector:
    matchLabels:
      app: pipeflow
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
  template:
    metadata:
      labels:
        app: pipeflow
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The preStop sleep, then --drain-seconds, then 80 s for agents to return and save.
      terminationGracePeriodSeconds: 690
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: pipeflow
      containers:
        - name: agent
          image: agent
          args:
            - agent:agent
            - --public-url=https://agent.example.com
            - --max-calls=100
            - --drain-seconds=600
          ports:
            - name: http
              containerPort: 8000
          # The database's address, and the keys of your providers and carrier.
          envFrom:
            - secretRef:
                name: pipeflow
          env:
            # Named here so that no pod starts without it, and makes up a secret of its own.
            - name: PIPEFLOW_SECRET
              valueFrom:
                secretKeyRef:
                  name: pipeflow
                  key: PIPEFLOW_SECRET
          # No CPU limit: throttling would put gaps in every call's audio.
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
            limits:
              memory: 1Gi
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          # Slow to act, since a restart ends every call.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1
          # Calls keep coming until every proxy has heard that this pod is going.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
