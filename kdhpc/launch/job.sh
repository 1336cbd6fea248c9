# shellcheck shell=bash
# Sourced by every kdhpc batch script: starts the ranks, and decides afterwards whether the job is requeued.
# This happens here, on the host, because an image has no scontrol. Its output, and all that SLURM has to say, goes
# to the job's own file, where `kdhpc status` finds the cause of a failure.

# An array's last task has the array's own number as SLURM_JOB_ID, and requeueing that would requeue all the tasks.
kdhpc_job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
kdhpc_job=${kdhpc_job:-$SLURM_JOB_ID}
kdhpc_attempt=${SLURM_RESTART_COUNT:-0}
kdhpc_folder=$(dirname "${BASH_SOURCE[0]}")
kdhpc_requeued=
kdhpc_told_to_stop=
# A rank leaves this file when it has stopped early. srun's exit code cannot tell, since it kills the other ranks.
export KDHPC_STOP_NOTE=$kdhpc_folder/$kdhpc_job.stopped-$kdhpc_attempt

echo "kdhpc: attempt $((kdhpc_attempt + 1)) began on $SLURM_JOB_NODELIST at $(date '+%F %T')"

fail() {
    echo "kdhpc: failed: $*"
    exit 1
}

# record_image IMAGE: exports its hash, which the first job to meet this file computes.
record_image() {
    local note digest
    [[ -e $1 ]] || fail "this node cannot see the image $1"
    [[ -f $1 ]] || return 0
    note=$kdhpc_folder/image-$(stat -L -c %i-%s-%Y -- "$1").sha256
    if ! digest=$(cat "$note" 2>/dev/null); then
        digest=$(sha256sum <"$1") || fail "cannot read the image $1"
        echo "$digest" >"$note.$kdhpc_job" && mv "$note.$kdhpc_job" "$note"
    fi
    # With the prefix, it replaces the value that the image has built in.
    export KDHPC_IMAGE_DIGEST=sha256:${digest%% *} APPTAINERENV_KDHPC_IMAGE_DIGEST=sha256:${digest%% *}
}

# requeue_if_due RANKS: the ranks are still `working`, have `stopped` at a request, or have `failed`.
requeue_if_due() {
    local state reason restarts preempted why=
    [[ -z $kdhpc_requeued ]] || return 0
    read -r state reason restarts preempted < <(
        squeue --noheader --states=all --jobs="$kdhpc_job" --Format=State:40,Reason:80,RestartCnt:10,PreemptTime:30
    )
    if ((restarts > kdhpc_attempt)); then
        return 0 # SLURM has requeued it by itself
    elif [[ $reason == TimeLimit ]]; then
        why="the time limit"
    elif [[ $state == RUNNING ]]; then
        [[ $1 == stopped ]] && why="a request to stop"
        [[ $1 != working && $preempted == *:* ]] && why="a preemption" # in its grace time
    # SLURM shows both a cancelled and a preempted job as COMPLETING, and one can be cancelled in its grace time.
    elif [[ $preempted == *:* && $(grep -a '\*\*\* JOB ' "$kdhpc_folder/$kdhpc_job.out" | tail -n 1) == *PREEMPT* ]]; then
        why="a preemption"
    fi
    [[ -n $why ]] || return 0
    if scontrol requeue "$kdhpc_job"; then
        kdhpc_requeued=yes
        echo "kdhpc: requeued after $why"
    else
        echo "kdhpc: failed: SLURM refused to requeue the job after $why; submit again to go on"
    fi
}

# After SIGTERM this script may be killed before the ranks have saved, so the decision cannot wait for them.
on_signal() {
    kdhpc_told_to_stop=yes
    requeue_if_due working
    [[ -z ${kdhpc_srun:-} ]] || kill -USR2 "$kdhpc_srun" 2>/dev/null # srun passes it on
}
trap on_signal TERM USR1 USR2

# run_ranks LOG COMMAND...: runs COMMAND once for each rank, and exits with the result.
run_ranks() {
    local log=$1 code=75 ranks=failed
    shift
    mkdir -p "$(dirname "$log")"
    if [[ -z $kdhpc_told_to_stop ]]; then
        srun --kill-on-bad-exit=1 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@" >>"$log" &
        kdhpc_srun=$!
        while kill -0 "$kdhpc_srun" 2>/dev/null; do wait "$kdhpc_srun"; done # a signal ends a wait
        wait "$kdhpc_srun"
        code=$?
    fi
    # Ranks that a warning catches while they start up die of it: 128 + USR1 or USR2. Death by SIGTERM is no such
    # sign, since that is also how srun ends the other ranks after a failure.
    if [[ -e $KDHPC_STOP_NOTE || -n $kdhpc_told_to_stop || $code =~ ^(75|138|140)$ ]]; then ranks=stopped; fi
    trap '' TERM USR1 USR2 # a requeue brings a SIGTERM
    rm -f "$KDHPC_STOP_NOTE"
    ((code == 0)) || requeue_if_due "$ranks"
    echo "kdhpc: ended with exit code $code"
    exit "$code"
}
