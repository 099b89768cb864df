# The coordinators' store. If you have an etcd, leave this out and change their --store.
apiVersion: v1
kind: Service
metadata:
  name: farhand-etcd
spec:
  clusterIP: None
  # No member is ready until it has found the others.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: farhand-etcd
spec:
  replicas: 3
  serviceName: farhand-etcd
  podManagementPolicy: Parallel
  # Name servers give a replaced pod's old address for 30 s, and a rollout must not go on till then.
  minReadySeconds: 45
  selector:
    matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: etcd}
    spec:
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: etcd}
      containers:
        - name: etcd
          image: quay.io/coreos/etcd:v3.5.21
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --advertise-client-urls=https://$(POD_NAME).farhand-etcd:2379
            - --initial-advertise-peer-urls=https://$(POD_NAME).farhand-etcd:2380
            - --initial-cluster=farhand-etcd-0=https://farhand-etcd-0.farhand-etcd:2380,farhand-etcd-1=https://farhand-etcd-1.farhand-etcd:2380,farhand-etcd-2=https://farhand-etcd-2.farhand-etcd:2380
            # Only a holder of etcd.key gets in. The port in clear has just health and metrics.
            - --cert-file=/etc/etcd-tls/etcd.pem
            - --key-file=/etc/etcd-tls/etcd.key
            - --trusted-ca-file=/etc/etcd-tls/etcd.pem
            - --client-cert-auth
            - --peer-cert-file=/etc/etcd-tls/etcd.pem
            - --peer-key-file=/etc/etcd-tls/etcd.key
            - --peer-trusted-ca-file=/etc/etcd-tls/etcd.pem
            - --peer-client-cert-auth
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --auto-compaction-retention=1h
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          readinessProbe:
            httpGet: {path: /health, port: 2381}
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: tls, mountPath: /etc/etcd-tls, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - {name: tls, secret: {secretName: farhand-etcd}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: farhand-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: etcd}
---
# A second fence, where the network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: farhand-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: etcd}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: coordinator}
      ports: [{port: 2379}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: etcd}
      ports: [{port: 2380}]
