#!/usr/bin/env bash
# Checks and times Lockstep on this machine's GPUs, or else on its CPU, in under
# 8 minutes. It goes on past failures, and writes one report.
# Usage: [PYTHON=a Python with torch] ./check [REPORT]
set -uo pipefail
root=$(dirname "$(readlink -f "$0")")
bin=$root/bin
report=${1:-lockstep-report.txt}
python=${PYTHON:-python3}
readonly budget_seconds=465
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
: >"$report" || exit 2
summary=()
failures=0

say() { printf '%s\n' "$@" | tee -a "$report"; }
conclude() { summary+=("$(printf '%-8s %s' "$1" "$2")"); }

# stage TITLE SECONDS COMMAND... leaves the command's output in $scratch/last.
stage() {
  local title=$1 limit=$2 start=$SECONDS status
  shift 2
  ((limit < budget_seconds - SECONDS)) || limit=$((budget_seconds - SECONDS))
  : >"$scratch/last"
  if ((limit < 5)); then
    conclude skipped "$title: no time was left"
    return
  fi
  say "" "== $title"
  timeout --kill-after=3 "$limit" "$@" 2>&1 </dev/null | tee -a "$report" "$scratch/last"
  status=${PIPESTATUS[0]}
  case $status in
    0) conclude ok "$title ($((SECONDS - start)) s)" ;;
    124 | 137) conclude FAILED "$title: stopped after $limit s" ;;
    *) conclude FAILED "$title: exit status $status" ;;
  esac
  ((status == 0)) || failures=$((failures + 1))
}

tokens_per_second() { sed -n 's/^[a-z ]*: \([0-9]*\) tokens\/s.*/\1/p' "$scratch/last"; }

# jobs_against_pytorch TITLE FILTER
jobs_against_pytorch() {
  stage "$1" 100 env LOCKSTEP_SOURCE_DIR="$root" LOCKSTEP_TEST_DEVICE="$device" \
    "$bin/gpu_jobs_test" --gtest_brief=1 --gtest_filter="$2"
  if grep -q SKIPPED "$scratch/last" && grep -q 'PASSED  \] 0 ' "$scratch/last"; then
    summary[-1]=$(printf '%-8s %s' skipped "$1: too few GPUs")
  fi
}

# against_pytorch PRESET SEQUENCES LENGTH MODE
against_pytorch() {
  if [[ -z $has_torch ]]; then
    conclude skipped "PyTorch $4, $1: $python has no torch for $device"
    return
  fi
  stage "PyTorch $4, $1" 130 "$python" "$root/pytorch_step.py" "$@" "$device"
  local theirs
  theirs=$(tokens_per_second)
  [[ -z ${ours[$1]} || -z $theirs ]] ||
    conclude "" "Lockstep is $(awk "BEGIN {printf \"%.2f\", ${ours[$1]} / $theirs}") times that"
}

say "$("$bin/lockstep" --version), $(cat "$root/commit"), $(date -u +%FT%TZ)"
if gpus=$(nvidia-smi --query-gpu=name,driver_version,memory.total,power.limit --format=csv 2>&1); then
  device=cuda speed=step-speed-cuda shapes=("gpt2-124m 64 1024" "qwen2.5-1.5b 32 2048")
  say "$gpus"
else
  device=cpu speed=step-speed shapes=("gpt2-124m 2 128")
  say "nvidia-smi lists no GPU, so this checks the CPU back end."
  conclude skipped "everything on a GPU, and Qwen2.5-1.5B"
fi
has_torch=$("$python" -c "import torch; torch.zeros(1, device='$device'); print(1)" 2>/dev/null)

# The most telling come first, in case time runs out.
stage "conformance suite" 100 "$bin/lockstep" selftest --device "$device"
jobs_against_pytorch "one worker against PyTorch's losses" '*bf16_on1*:*llama*_on1*:OneGpuJob.*'
declare -A ours
for shape in "${shapes[@]}"; do
  read -ra words <<<"$shape"
  stage "speed, ${words[0]}" 100 "$bin/$speed" "${words[@]}"
  ours[${words[0]}]=$(tokens_per_second)
  [[ -z ${ours[${words[0]}]} ]] || conclude "" "$(grep '^lockstep: ' "$scratch/last")"
done
jobs_against_pytorch "two workers against PyTorch's losses" '*_on2*:GpuCluster.*:*SameBits'
for mode in eager compiled; do
  for shape in "${shapes[@]}"; do
    read -ra words <<<"$shape"
    against_pytorch "${words[@]}" "$mode"
  done
done

say "" "== Summary, after $SECONDS s" "${summary[@]}"
echo "The report is $report."
((failures == 0))
