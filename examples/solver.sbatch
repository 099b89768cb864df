#!/bin/bash
# The solver as a Slurm job that restarts its workers. With Farhand's environment active:
#
#     sbatch examples/solver.sbatch              # add --nodes=2 for a node each
#
#SBATCH --job-name=farhand-solver
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=1G
#SBATCH --time=10
#SBATCH --no-kill
set -euo pipefail

FARHAND_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export FARHAND_TOKEN
farhand coordinator &

# Slurm never restarts a task, but it starts another step. So each worker is a step of its own.
keep_running() {
    for _ in 1 2 3 4 5; do
        srun --nodes=1 --ntasks=1 --exact --job-name="worker-$1" farhand worker --task "$1" && break
    done
}
for task in $(seq 0 $((SLURM_NTASKS - 1))); do
    keep_running "$task" &
done

python examples/solver.py --on slurm
