# Build the image from the Triton that you serve with, by installing autotune in it.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: autotune
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 18000
      backoffLimit: 2
      # An evicted pod is replaced, and carries the run on. A verdict is not tried again.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [1, 2, 3, 4]}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: autotune
              image: your-triton-with-autotune
              workingDir: /data
              # The repository is a folder of the volume, so that exports can be staged beside it.
              command: [sh, -c, "exec autotune nightly studies/*.yaml --export-to /data/models"]
              envFrom:
                - secretRef: {name: autotune, optional: true}
              resources:
                limits: {nvidia.com/gpu: 1}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: autotune}
            - name: shm
              emptyDir: {medium: Memory}
