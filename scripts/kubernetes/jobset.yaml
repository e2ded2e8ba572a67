# An example that has not been run: four nodes of eight GPUs. It needs the JobSet controller, and a save_folder on S3.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: olmo
spec:
  failurePolicy:
    maxRestarts: 5 # All pods start again, and the run resumes by itself.
  replicatedJobs:
    - name: node
      template:
        spec:
          completionMode: Indexed
          completions: 4
          parallelism: 4
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 660 # An evicted pod has the time to save.
              containers:
                - name: train
                  image: YOUR_IMAGE
                  command:
                    - torchrun
                    - --nnodes=4
                    - --nproc-per-node=8
                    - --node-rank=$(NODE_RANK)
                    - --master-addr=olmo-node-0-0.olmo
                    - --shutdown-timeout=600
                    - scripts/train.py
                    - /config/run.yaml
                  env:
                    - name: NODE_RANK
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                  envFrom:
                    - secretRef: {name: olmo-s3}
                  resources:
                    limits:
                      nvidia.com/gpu: 8 # or amd.com/gpu
                  volumeMounts:
                    - {name: config, mountPath: /config}
                    - {name: shared-memory, mountPath: /dev/shm} # NCCL needs more than a container's 64 MB.
              volumes:
                - name: config
                  configMap: {name: olmo-run}
                - name: shared-memory
                  emptyDir: {medium: Memory}
