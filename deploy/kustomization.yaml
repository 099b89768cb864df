# Workers, two coordinators and their etcd. docs/deployment.md has the steps.

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - settings.yaml
  - data.yaml
  - etcd.yaml
  - coordinators.yaml
  - workers.yaml

# Secrets come from files that git ignores, so that there is no default to forget to change.
secretGenerator:
  # These two get a hash of their content in their names, so a change replaces the pods.
  - name: farhand-daemons
    envs: [.env]
  - name: farhand-etcd
    files: [etcd.pem, etcd.key]
  # The token again, under a fixed name, for clients that are applied on their own.
  - name: farhand-token
    envs: [.env]
    options: {disableNameSuffixHash: true}

# Set newName to where you pushed the image.
images:
  - name: farhand
    newName: farhand
    newTag: 0.2.0
