#!/usr/bin/env bash
# Four context ranks on one node and four generation ranks on another, with kvferry on the PATH of both:
#   (umask 077 && openssl rand -hex 32 > ~/.kvferry-secret)
#   sbatch docker/pair.sbatch
#SBATCH --job-name=kvferry
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00
set -euo pipefail

export KVFERRY_MODEL=llama-3.1-70b
export KVFERRY_PARALLEL=tp=4
export KVFERRY_CACHE_SIZE=20GiB
export KVFERRY_SECRET_FILE=${KVFERRY_SECRET_FILE:-$HOME/.kvferry-secret}

# The APIs take HTTPS. kvferry's clients need only the secret, and curl and Prometheus need this.
kvferry certificate >"kvferry-$SLURM_JOB_ID.pem"

# Each task takes its rank from srun, and adds its local rank to the ports and to the device. Their ready lines, which
# a scheduler needs, collect in ROLE-JOB.jsonl.
serve() {
  local role=$1 node=$2
  srun --nodes=1 --ntasks=4 --cpus-per-task=8 --nodelist="$node" --kill-on-bad-exit --propagate=NONE \
    kvferry serve --role="$role" --memory=cuda:0 --listen=0.0.0.0:7400 --http=0.0.0.0:8400 --advertise="$node" \
    >"$role-$SLURM_JOB_ID.jsonl"
}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
serve context "${nodes[0]}" &
serve generation "${nodes[1]}" &

# A side that fails ends the job.
wait -n
wait -n
