# The digits demo, and the pattern for any client. Set its image, then:
#
#   kubectl apply -f deploy/digits-job.yaml
#   kubectl logs --follow job/farhand-digits
apiVersion: batch/v1
kind: Job
metadata:
  name: farhand-digits
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      # Otherwise the script has the process id 1, and so ignores SIGTERM.
      shareProcessNamespace: true
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: digits
          image: farhand:0.2.0
          command: [python, examples/digits.py]
          envFrom:
            - configMapRef: {name: farhand}
            - secretRef: {name: farhand-token}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
