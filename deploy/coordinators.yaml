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
    - {name: dashboard, port: 7480}
    - {name: metrics, port: 9470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: farhand-coordinator
spec:
  replicas: 2
  serviceName: farhand-coordinator
  podManagementPolicy: Parallel
  # Name servers give a replaced pod's old address for 30 s, and a rollout must not go on till then.
  minReadySeconds: 45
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
            - --dashboard=0.0.0.0:7480
            - --metrics=0.0.0.0:9470
            - --store-tls-ca=/etc/etcd-tls/etcd.pem
            - --store-tls-cert=/etc/etcd-tls/etcd.pem
            - --store-tls-key=/etc/etcd-tls/etcd.key
            - --store=etcds://farhand-etcd-0.farhand-etcd:2379,farhand-etcd-1.farhand-etcd:2379,farhand-etcd-2.farhand-etcd:2379
          envFrom:
            - configMapRef: {name: farhand}
            - secretRef: {name: farhand-daemons}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: dashboard, containerPort: 7480}
            - {name: metrics, containerPort: 9470}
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
          volumeMounts:
            - {name: tls, mountPath: /etc/etcd-tls, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - {name: tls, secret: {secretName: farhand-etcd}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: farhand-coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: coordinator}
