# A job of two nodes for Kubeflow's training operator. It has not run on a cluster.
#   kubectl create secret generic regroup --from-literal=secret="$(head -c 32 /dev/urandom | base64)"
#   kubectl apply -f pytorchjob.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: gpt
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          terminationGracePeriodSeconds: 120  # --shutdown-timeout, and then the last checkpoint.
          containers:
            - name: pytorch
              image: IMAGE  # With torch, regroup and this folder in it.
              command: [regroup, run, --max-restarts=10, examples/train_gpt_resilient.py]
              args: [--checkpoint-dir=/shared/gpt]
              env:
                - name: REGROUP_SECRET
                  valueFrom: {secretKeyRef: {name: regroup, key: secret}}
              resources: {limits: {nvidia.com/gpu: 8}}
              volumeMounts: [{name: shared, mountPath: /shared}]
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: shared}  # ReadWriteMany.
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
