apiVersion: batch/v1
kind: Job
metadata:
  name: jspec
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 10
  podFailurePolicy:
    rules:
      # Trying again cannot mend a refusal (2) or rows with errors (3).
      - action: FailIndex
        onExitCodes: {containerName: jspec, operator: In, values: [2, 3]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: jspec
          image: jspec
          args:
            - generate
            - --model=s3://bucket/qwen3
            - --spec-model=Qwen/Qwen3-0.6B
            - --seed=1
            - --input=s3://bucket/prompts.jsonl
            - --output=s3://bucket/answers/$(SHARD).jsonl
            - --shard=$(SHARD)/8
          env:
            - name: SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: JAX_COMPILATION_CACHE_DIR
              value: s3://bucket/xla
          resources:
            limits: {nvidia.com/gpu: 1}
