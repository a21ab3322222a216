#!/bin/bash
# Trains one job on every GPU of the allocation, through time limits and preemption.
# Usage, in a folder that all nodes share: sbatch train.sbatch JOB.yaml [--set KEY=VALUE...]
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes to finish a step and save it.
#SBATCH --signal=B:USR1@300

save_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID"
  wait "$step" || scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap save_and_requeue USR1
# On preemption Slurm signals the step itself, and requeues. It must have time to save.
trap 'wait "$step"; exit' TERM

srun lockstep run "$@" &
step=$!
wait "$step"
