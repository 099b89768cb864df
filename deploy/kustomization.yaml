# Workers, two coordinators and their etcd. docs/kubernetes.md explains them.
#
#   echo "FARHAND_TOKEN=$(openssl rand -hex 32)" > deploy/.env
#   kubectl apply -k deploy

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - settings.yaml
  - etcd.yaml
  - coordinators.yaml
  - workers.yaml

# The secret comes from a file that git ignores, so that there is no default to forget to change.
secretGenerator:
  - name: farhand-token
    envs: [.env]
    options: {disableNameSuffixHash: true}

# Set newName to where you pushed the image.
images:
  - name: farhand
    newName: farhand
    newTag: 0.1.0
