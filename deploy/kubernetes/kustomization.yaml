# kubectl create secret generic pipeflow --from-env-file=secrets.env
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - network.yaml
  - scaling.yaml
images:
  - name: agent
    newName: registry.example.com/agent
    newTag: "1"
