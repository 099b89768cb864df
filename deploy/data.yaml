# The workers' data root. It takes a storage class that several nodes can write to, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: farhand-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
