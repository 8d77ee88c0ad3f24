#!/usr/bin/env bash
# Serves one model on all GPUs of several nodes, to clients on any node. docs/cluster.md explains it.
#
#   sbatch [--nodes=N] deploy/several-nodes.sbatch MODEL [--launcher srun] [FLAGS OF rouse serve]
#
#SBATCH --job-name=rouse
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@180
set -euo pipefail

if [[ -z ${VLLM_API_KEY:-} && " $*" != *" --api"[-_]key* ]]; then
    VLLM_API_KEY=$(head -c 24 /dev/urandom | base64)
    (umask 077 && echo "$VLLM_API_KEY" >"rouse-$SLURM_JOB_ID.key")
fi
export VLLM_API_KEY

# The server takes this shell's place, so that it gets the warning signal. It finds the job's other
# nodes by itself.
exec rouse serve -tp $((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1})) \
    --host 0.0.0.0 --port 0 --rpc tcp://127.0.0.1:0 \
    --ready-file "rouse-$SLURM_JOB_ID.json" --shutdown-timeout 150 "$@"
