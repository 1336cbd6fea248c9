#!/bin/bash
# Written by `kdhpc sbatch`. Queues the scripts beside it, joined by dependencies.
# Running it again is safe: stages that have finished meanwhile end at once.
set -euo pipefail
cd "$(dirname "$0")"
records=/work/out/slurm

# These would override the scripts' options, or describe a job that this shell is inside of.
inherited='^(SLURMD?|SRUN|SBATCH|SQUEUE|SINFO|SCANCEL|SUBMITIT)_|^(RANK|LOCAL_RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|CUDA_VISIBLE_DEVICES)$'
kept='^SLURM_(CONF|CONF_SERVER|JWT)$'
for name in $(compgen -e); do
    if [[ $name =~ $inherited && ! $name =~ $kept ]]; then unset "$name"; fi
done

names=$(squeue --me --all --noheader --format=%j)
if grep -q -F -e .KEY <<<"$names"; then
    echo "Jobs of this run are still in the queue. Let them end, or cancel them." >&2
    exit 1
fi

# queue SCRIPT TASKS DEPENDENCY RECORD: prints the job id. `kdhpc status` reads the record.
queue() {
    local job
    job=$(sbatch --parsable ${3:+"--dependency=$3"} "./$1") || return
    job=${job%%;*}
    printf '%s\n' "$4" >"$records/.$job" && mv "$records/.$job" "$records/$job.json"
    echo "$1: job $job" >&2
    echo "$job"
}

prepare_1=$(queue 01-prepare.sbatch 1 "" \
    '{"format_version": 1, "stage": "prepare", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1}')
teach_2=$(queue 02-teach.sbatch 4 "afterok:$prepare_1" \
    '{"format_version": 1, "stage": "teach", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0, 1, 2, 3], "tasks": 4}')
finalize_3=$(queue 03-finalize.sbatch 1 "afterany:$teach_2" \
    '{"format_version": 1, "stage": "finalize", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1}')
train_sft_4=$(queue 04-train-sft.sbatch 1 "afterok:$prepare_1" \
    '{"format_version": 1, "stage": "train-sft", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1}')
train_kd_5=$(queue 05-train-kd.sbatch 1 "afterok:$finalize_3" \
    '{"format_version": 1, "stage": "train-kd", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1}')
evaluate_6=$(queue 06-evaluate.sbatch 1 "afterok:$finalize_3,afterany:$train_sft_4:$train_kd_5" \
    '{"format_version": 1, "stage": "evaluate", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1}')
report_7=$(queue 07-report.sbatch 1 "afterok:$evaluate_6" \
    '{"format_version": 1, "stage": "report", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1}')
