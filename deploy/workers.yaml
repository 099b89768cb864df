apiVersion: v1
kind: Service
metadata:
  name: farhand-worker
spec:
  clusterIP: None
  # A worker that is deep in a kernel misses its readiness probe, and must keep its name.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: worker}
  ports:
    - {name: grpc, port: 7471}
    - {name: lane, port: 7481}
    - {name: metrics, port: 9470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: farhand-worker
spec:
  replicas: 2
  serviceName: farhand-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: farhand, app.kubernetes.io/component: worker}
    spec:
      terminationGracePeriodSeconds: 30
      # Kubernetes would set variables that begin with FARHAND_, after the services' names.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: farhand
          # It registers its address, since name servers remember a restarted pod's old one.
          args:
            - worker
            - --listen=0.0.0.0:7471
            - --advertise=$(POD_IP):7471
            - --lane-port=7481
            - --metrics=0.0.0.0:9470
            - --data-root=/data
            - --spill-dir=/var/spool/farhand
            - --spill-limit=16GiB
          envFrom:
            - configMapRef: {name: farhand}
            - secretRef: {name: farhand-daemons}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: FARHAND_TASK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: FARHAND_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
          ports:
            - {name: grpc, containerPort: 7471}
            - {name: lane, containerPort: 7481}
            - {name: metrics, containerPort: 9470}
          # Tensors may take 80% of the memory limit. The rest are spilled to the node's disk.
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 16Gi}
            limits: {cpu: "2", memory: 4Gi}
          # Kubernetes' own gRPC probes speak no TLS, and can't tell a long kernel from a hang.
          startupProbe:
            exec: &health
              command: [farhand, health, "127.0.0.1:7471"]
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
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: data, mountPath: /data}
            - {name: spill, mountPath: /var/spool/farhand}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: data, persistentVolumeClaim: {claimName: farhand-data}}
        - {name: spill, emptyDir: {}}
