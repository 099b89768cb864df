#!/bin/bash
# The digits demo as a Slurm job. From the repository, with Farhand's environment active:
#
#     sbatch examples/digits.sbatch              # add --nodes=2 for a node each
#
#SBATCH --job-name=farhand-digits
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=1G
#SBATCH --time=10
set -euo pipefail

# A secret for this job alone. srun passes it on to the workers.
FARHAND_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export FARHAND_TOKEN

# Nobody is told an address or a task number: each finds them in Slurm's variables.
farhand coordinator &
coordinator=$!
srun farhand worker &
workers=$!

stop() {
    scancel --signal=TERM "$SLURM_JOB_ID" # reaches the workers, and not this script
    wait "$workers" || true
    kill "$coordinator"
    wait
}
trap stop EXIT

python examples/digits.py --on slurm
