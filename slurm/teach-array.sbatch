#!/bin/bash
# The teacher as a job array of your own, without `kdhpc submit`. Each array task finds its share by itself,
# and each process its rank. Compute nodes have no network, so prepare first, which also fetches the models:
#
#   apptainer exec kdhpc.sif kdhpc prepare job.yaml
#   env -u HF_TOKEN sbatch slurm/teach-array.sbatch kdhpc.sif job.yaml
#   apptainer exec kdhpc.sif kdhpc finalize job.yaml     # when the array has ended
#
# Queue it again, with an array of any size, to teach what is missing. Folders beyond the working directory and your
# home must be bound: export APPTAINER_BIND=/scratch. AMD's GPUs need --rocm in place of --nv.

#SBATCH --job-name=teach
#SBATCH --array=0-15
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR2@600
#SBATCH --output=teach-%A_%a.log

export HF_HUB_OFFLINE=1

# The time warning comes to this shell alone (B:), which tells the ranks through a file. A signal to them would also
# end the FUSE process that serves their image.
export KDHPC_STOP_FILE=$PWD/teach-$SLURM_JOB_ID.stop
trap 'touch "$KDHPC_STOP_FILE"' USR2
trap 'rm -f "$KDHPC_STOP_FILE"' EXIT

srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    apptainer exec --no-eval --nv "$1" kdhpc teach "${@:2}" &
while kill -0 $! 2>/dev/null; do wait $!; done # the warning ends a wait
wait $!
