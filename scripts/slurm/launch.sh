# The end of every job script: trains, and queues the job again if a signal cut the run short.

# Compile caches belong on each node's own disk.
export TORCHINDUCTOR_CACHE_DIR=/tmp/$USER/inductor TRITON_CACHE_DIR=/tmp/$USER/triton

# Slurm signals the tasks before the time limit. They save and exit 0, as a finished run does, so the
# log tells the two apart.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
srun --kill-on-bad-exit=1 python scripts/train.py "$@" 2>&1 | tee "$log"
if grep -q '^Stopped at step [0-9]* by a signal$' "$log"; then
  scontrol requeue "$SLURM_JOB_ID"
fi
