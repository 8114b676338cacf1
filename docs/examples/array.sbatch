#!/bin/bash
#SBATCH --array=0-7
#SBATCH --gpus=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60

# A task that is preempted resumes by itself. After the time limit, submit this again.
# When all are done: jspec merge answers --input prompts.jsonl --output answers.parquet
exec jspec generate --model Qwen/Qwen3-8B --spec-model Qwen/Qwen3-0.6B --seed 1 \
    --input prompts.jsonl --output "answers/$SLURM_ARRAY_TASK_ID.jsonl" \
    --shard "$SLURM_ARRAY_TASK_ID/8"
