# The end of every job script. It trains, and queues the job again after a signal, a hang or a host's fault.

# Caches belong on each node's own disk.
cache=/tmp/olmo-train-$(id -u)
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$cache/inductor}
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton}
export MIOPEN_USER_DB_PATH=${MIOPEN_USER_DB_PATH:-$cache/miopen}
export MIOPEN_CUSTOM_CACHE_DIR=${MIOPEN_CUSTOM_CACHE_DIR:-$cache/miopen}

max_retries=${OLMO_TRAIN_MAX_RETRIES:-5}

# The ranks on this node tell the script how the run ended, by these two files.
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export OLMO_TRAIN_REQUEUE_FILE=$folder/requeue
export OLMO_TRAIN_FAILURE_FILE=$folder/failure

job_field() {
  squeue --noheader --jobs="$SLURM_JOB_ID" --states=all --format="$1" | sed 's/^(null)$//'
}

# scancel signals the tasks too, and a job that was cancelled must stay so.
may_requeue() {
  case $(job_field '%T %r') in
    RUNNING* | *TimeLimit) return 0 ;;
    *) return 1 ;;
  esac
}

# The count of retries must outlive this script, and Slurm's own count includes the time limits.
# So it is kept at the end of the job's comment.
retries() {
  job_field %k | sed -n 's/.*\[retries: \([0-9]*\)\]$/\1/p'
}

set_retries() {
  local comment
  comment=$(job_field %k | sed 's/ *\[retries: [0-9]*\]$//')
  scontrol update JobId="$SLURM_JOB_ID" Comment="${comment:+$comment }[retries: $1]"
}

# Prints the job's excluded nodes and this one, unless the job could then never start.
excluding() {
  local excluded others
  excluded=$(job_field %x)
  excluded=${excluded:+$excluded,}$1
  others=$(sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format=%N |
    grep --count --invert-match --line-regexp --fixed-strings "$(scontrol show hostnames "$excluded")") || true
  if [ "$others" -ge "$SLURM_JOB_NUM_NODES" ]; then
    echo "$excluded"
  fi
}

retry() {
  local host=$1 count excluded=
  count=$(($(retries) + 1))
  if [ "$count" -gt "$max_retries" ]; then
    echo "Not retrying: the job has failed $count times, and OLMO_TRAIN_MAX_RETRIES is $max_retries" >&2
    return
  fi
  set_retries "$count"
  if [ -n "$host" ]; then
    excluded=$(excluding "$host")
  fi
  echo "Retry $count of $max_retries${excluded:+, without $excluded}" >&2
  # Only a pending job's nodes can be changed. Requeuing signals this script, and the job waits for its end.
  trap '' TERM
  scontrol requeue "$SLURM_JOB_ID"
  if [ -n "$excluded" ]; then
    scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded"
  fi
}

# When a task dies, the others get a minute to name it, and to write their stacks.
# From Slurm 22.05 to 23.11.0, srun does not inherit --cpus-per-task.
srun --kill-on-bad-exit=0 --wait=60 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  python scripts/train.py "$@" &
launcher=$!

# This shell outlives a signal, and srun passes SIGUSR1 on to the tasks. A trap ends `wait` early.
trap 'interrupted=true; kill -USR1 "$launcher" 2>/dev/null || true' USR1 TERM HUP
interrupted=true
while $interrupted; do
  interrupted=false status=0
  wait "$launcher" || status=$?
done

advice= host=
if [ -e "$OLMO_TRAIN_FAILURE_FILE" ]; then
  read -r advice host <"$OLMO_TRAIN_FAILURE_FILE" || true
fi

if ! may_requeue || [ "$advice" = stop ]; then
  :
elif [ "$advice" = retry ]; then
  retry "$host"
elif [ -e "$OLMO_TRAIN_REQUEUE_FILE" ] || [ "$status" = 138 ]; then # 138 is SIGUSR1 before Python had started.
  set_retries 0
  scontrol requeue "$SLURM_JOB_ID"
elif [ "$status" -gt 128 ]; then
  # A task was killed, and no rank on this node was left to say which.
  retry "$SLURMD_NODENAME"
fi
exit "$status"
