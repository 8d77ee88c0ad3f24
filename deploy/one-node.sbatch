#!/usr/bin/env bash
# Serves a model on the GPUs of one node. docs/cluster.md explains it.
#
#   sbatch [--gpus-per-node=N] deploy/one-node.sbatch MODEL [FLAGS OF rouse serve]
#
#SBATCH --job-name=rouse
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@180
set -euo pipefail

# Other people's jobs share the node, and so its loopback and its ports.
if [[ -z ${VLLM_API_KEY:-} && " $*" != *" --api"[-_]key* ]]; then
    VLLM_API_KEY=$(head -c 24 /dev/urandom | base64)
    (umask 077 && echo "$VLLM_API_KEY" >"rouse-$SLURM_JOB_ID.key")
fi
export VLLM_API_KEY

# The server takes this shell's place, so that it gets the warning signal.
exec rouse serve -tp "${SLURM_GPUS_ON_NODE:-1}" --port 0 --rpc tcp://127.0.0.1:0 \
    --ready-file "rouse-$SLURM_JOB_ID.json" --shutdown-timeout 150 "$@"
