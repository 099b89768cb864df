# One leads and one stands by. Agents have both names, from settings.yaml, and find the leader.
apiVersion: v1
kind: Service
metadata:
  name: farhand-coordinator
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: farhand-coordinator
spec:
  replicas: 2
  serviceName: farhand-coordinator
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: coordinator}
    spec:
      # On SIGTERM the leader hands over at once.
      terminationGracePeriodSeconds: 15
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: coordinator}
      containers:
        - name: coordinator
          image: farhand
          args:
            - coordinator
            - --listen=0.0.0.0:7470
            - --store=etcd://farhand-etcd-0.farhand-etcd:2379,farhand-etcd-1.farhand-etcd:2379,farhand-etcd-2.farhand-etcd:2379
          envFrom:
            - configMapRef: {name: farhand}
            - secretRef: {name: farhand-token}
          ports:
            - {name: grpc, containerPort: 7470}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          # Kubernetes' own gRPC probes speak no TLS. A standby passes these, so a rollout goes on.
          startupProbe:
            exec: &health
              command: [farhand, health, "127.0.0.1:7470"]
            periodSeconds: 3
            timeoutSeconds: 20
            failureThreshold: 100
          readinessProbe:
            exec: *health
            periodSeconds: 15
            timeoutSeconds: 20
          livenessProbe:
            exec: *health
            periodSeconds: 30
            timeoutSeconds: 20
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: farhand-coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: coordinator}
