# Variables for every daemon and client. Any flag can go here, as its FARHAND_ variable.
apiVersion: v1
kind: ConfigMap
metadata:
  name: farhand
data:
  FARHAND_COORDINATOR: farhand-coordinator-0.farhand-coordinator:7470,farhand-coordinator-1.farhand-coordinator:7470
