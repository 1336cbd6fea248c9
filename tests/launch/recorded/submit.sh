#!/bin/bash
# Written by `kdhpc sbatch`. Checksum: KEY
# Queues the scripts beside it, joined by dependencies.
# Running it again is safe: stages that have finished meanwhile end at once.
records=/work/out/slurm
tag=.KEY
cluster=''
max_queued=0
pause=60
inherited='^(SLURMD?|SRUN|SBATCH|SQUEUE|SINFO|SCANCEL|SUBMITIT)_|^(RANK|LOCAL_RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|CUDA_VISIBLE_DEVICES)$|^((APPTAINER|SINGULARITY)ENV_)?(HF|HUGGING_?FACE_HUB)_TOKEN$'
kept='^SLURM_(CONF|CONF_SERVER|JWT)$'
id_line='^(Submitted batch job )?([0-9]+)(;[^ ]+| on cluster [^ ]+)? *$'

set -euo pipefail
cd "$(dirname "$0")"
if [[ -z $cluster && -n ${SBATCH_CLUSTERS:-}${SLURM_CLUSTERS:-} ]]; then
    echo "This shell names a cluster, and these scripts name none. Set \`cluster\` in the site file, and write them again." >&2
    exit 1
fi
# These would override the scripts' options, describe a job that this shell is inside of, or leak a token.
for name in $(compgen -e); do
    if [[ $name =~ $inherited && ! $name =~ $kept ]]; then unset "$name"; fi
done

# A line for each of this user's jobs and array tasks: its number, and its name.
own_jobs() { squeue ${cluster:+"--clusters=$cluster"} --me --all --array --noheader --format='%F %j' | sed '/^CLUSTER/d'; }

live=$(own_jobs)
if grep -q -F -e "$tag" <<<"$live"; then
    echo "Jobs of this run are still in the queue. Let them end, or cancel them." >&2
    exit 1
fi

ids=()
status=0

# wait_for_room SCRIPT TASKS
wait_for_room() {
    until live=$(own_jobs) && (($(grep -c . <<<"$live") + $2 <= max_queued)); do
        echo "$1: waiting for room under the limit of $max_queued jobs" >&2
        sleep "$pause"
    done
}

# SLURM forgets a job minutes after its end, and then refuses or ignores a dependency on it.
has_left() { ((max_queued > 0)) && ! grep -q "^$1 " <<<"$live"; }

# queue NUMBER SCRIPT TASKS NEEDS AFTER RECORD: NEEDS numbers the scripts that must succeed first, and AFTER those that
# must only end. `kdhpc status` reads the record.
queue() {
    local number job needs="" after="" waits said line
    ((max_queued == 0)) || wait_for_room "$2" "$3"
    for number in $4; do
        job=${ids[number]:-}
        if [[ -n $job ]] && ! has_left "$job"; then
            needs+=:$job
        elif ! grep -q -s -a -x 'kdhpc: ended with exit code 0' "$records/$job.out"; then
            echo "$2: not queued, as a job that it needs did not succeed" >&2
            status=1
            return
        fi
    done
    for number in $5; do
        job=${ids[number]:-}
        if [[ -n $job ]] && ! has_left "$job"; then after+=:$job; fi
    done
    waits=${needs:+afterok$needs}${needs:+${after:+,}}${after:+afterany$after}

    # A site's own sbatch may print more than the id, such as a banner or its reasons to refuse.
    said=$(sbatch --parsable ${waits:+"--dependency=$waits"} "./$2") || { echo "$said" >&2; exit 1; }
    job=
    while IFS= read -r line; do
        if [[ $line =~ $id_line ]]; then job=${BASH_REMATCH[2]}; fi
    done <<<"$said"
    [[ -n $job ]] || { echo "$2: sbatch gave no job id. Look at squeue for the job. It said: $said" >&2; exit 1; }
    ids[$1]=$job
    printf '%s\n' "$6" >"$records/.$job"
    mv "$records/.$job" "$records/$job.json"
    echo "$2: job $job" >&2
}

queue 1 01-prepare.sbatch 1 '' '' \
    '{"format_version": 1, "stage": "prepare", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1, "cluster": null}'
queue 2 02-teach.sbatch 4 1 '' \
    '{"format_version": 1, "stage": "teach", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0, 1, 2, 3], "tasks": 4, "cluster": null}'
queue 3 03-finalize.sbatch 1 '' 2 \
    '{"format_version": 1, "stage": "finalize", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1, "cluster": null}'
queue 4 04-train-sft.sbatch 1 1 '' \
    '{"format_version": 1, "stage": "train-sft", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1, "cluster": null}'
queue 5 05-train-kd.sbatch 1 3 '' \
    '{"format_version": 1, "stage": "train-kd", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1, "cluster": null}'
queue 6 06-evaluate.sbatch 2 3 '4 5' \
    '{"format_version": 1, "stage": "evaluate", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0, 1], "tasks": 2, "cluster": null}'
queue 7 07-report.sbatch 1 3 6 \
    '{"format_version": 1, "stage": "report", "key": "KEY", "frozen": "/work/out/store/jobs/KEY.yaml", "indices": [0], "tasks": 1, "cluster": null}'
exit "$status"
