#!/usr/bin/env bash
# Checks and times Lockstep on this machine's GPUs, or else on its CPU, in under
# 8 minutes. It goes on past failures, and writes one report.
# Usage: [PYTHON=a Python with torch] ./check [--only STAGE,...] [--seconds LIMIT] [--toy] [REPORT]
# --toy shrinks every size, to try the check itself.
set -uo pipefail
root=$(dirname "$(readlink -f "$0")")
bin=$root/bin
python=${PYTHON:-python3}
# The most telling come first, in case time runs out.
readonly all_stages=(hopper selftest speed jobs parquet ranks experts delta qwen3_5 fusions large run overlap engines pytorch llmq long sanitizer)
stages=("${all_stages[@]}")
toy=()
budget_seconds=
report=lockstep-report.txt

refuse() {
  echo "$1 Usage: check [--only STAGE,...] [--seconds LIMIT] [--toy] [REPORT]. The stages: ${all_stages[*]}." >&2
  exit 2
}
while (($# > 0)); do
  case $1 in
    --only)
      [[ -n ${2:-} ]] || refuse "--only needs a stage."
      IFS=, read -ra stages <<<"$2"
      shift
      ;;
    --seconds)
      [[ ${2:-} =~ ^[1-9][0-9]{0,5}$ ]] || refuse "--seconds needs a number."
      budget_seconds=$2
      shift
      ;;
    --toy) toy=(--toy) ;;
    -*) refuse "There is no option $1." ;;
    *) report=$1 ;;
  esac
  shift
done
for name in "${stages[@]}"; do
  [[ " ${all_stages[*]} " == *" $name "* ]] || refuse "There is no stage \"$name\"."
done

is_toy() { ((${#toy[@]} > 0)); }
# Toy sizes are for an emulator, which is slow.
slowness=1
if is_toy; then slowness=4; fi
: "${budget_seconds:=$((465 * slowness))}"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
: >"$report" || exit 2
summary=()
failures=0

say() { printf '%s\n' "$@" | tee -a "$report"; }
conclude() { summary+=("$(printf '%-8s %s' "$1" "$2")"); }
# Repeats in the summary the last command's lines that match.
quote() { while read -r line; do conclude "" "$line"; done < <(grep -E "$1" "$scratch/last"); }

# within SECONDS COMMAND... also ends whatever the command leaves in its process
# group, since a job that hung would keep the GPU from the stages that follow.
within() {
  timeout --kill-after=3 "$@" &
  wait $!
  local status=$?
  kill -KILL -- "-$!" 2>/dev/null
  return "$status"
}

# attempt TITLE SECONDS COMMAND... leaves the command's output in $scratch/last.
attempt() {
  local title="$stage: $1" limit=$(($2 * slowness)) start=$SECONDS shortened=false status
  shift 2
  if ((limit >= budget_seconds - SECONDS)); then limit=$((budget_seconds - SECONDS)) shortened=true; fi
  : >"$scratch/last"
  if ((limit < 5)); then
    conclude skipped "$title: no time was left. Run \`check --only $stage\`."
    return
  fi
  say "" "== $title"
  within "$limit" "$@" 2>&1 </dev/null | tee -a "$report" "$scratch/last"
  status=${PIPESTATUS[0]}
  # Running out of the check's time is no fault, unless one was found before that.
  if $shortened && ((SECONDS - start >= limit && (status == 124 || status == 137))) &&
    ! grep -qE 'FAILED|^=+ +at ' "$scratch/last"; then
    conclude skipped "$title: time ran out after $limit s. Run \`check --only $stage --seconds $((4 * budget_seconds))\`."
    return
  fi
  case $status in
    0) conclude ok "$title ($((SECONDS - start)) s)" ;;
    124 | 137) conclude FAILED "$title: stopped after $limit s" ;;
    *) conclude FAILED "$title: exit status $status" ;;
  esac
  ((status == 0)) || failures=$((failures + 1))
}

needs_gpu() {
  [[ $device == cuda ]] && return
  conclude skipped "$stage: there is no GPU"
  return 1
}

readonly fp8="training {precision: PRECISION_FP8}"
has_fp8() {
  [[ $device == cuda ]] && "$bin/lockstep" plan "$root/examples/tiny.yaml" --set training.precision=fp8 &>/dev/null && return
  conclude skipped "$stage: there is no GPU with FP8"
  return 1
}

# job_tests TITLE FILTER [VARIABLE=VALUE]...
job_tests() {
  attempt "$1" 120 env LOCKSTEP_SOURCE_DIR="$root" LOCKSTEP_TEST_DEVICE="$device" "${@:3}" \
    "$bin/gpu_jobs_test" --gtest_brief=1 --gtest_filter="$2"
  if [[ ${summary[-1]} == ok* ]] && grep -q 'PASSED  \] 0 ' "$scratch/last"; then
    summary[-1]=$(printf '%-8s %s' skipped "$stage: $1: no test could run")
  fi
  quote '^\[  (FAILED|SKIPPED) +\] [0-9]'
}

# time_engine ENGINE
time_engine() {
  attempt "attention alone, $1" 60 "$bin/attention-speed-cuda" "$1" "${toy[@]}"
  quote "^$1: "
  if [[ ${summary[*]} != *"$1: "*TFLOP* ]]; then conclude skipped "$stage: $1 timed nothing here"; fi
}

tokens_per_second() { sed -n 's/^[a-z ]*: \([0-9]*\) tokens\/s.*/\1/p' "$scratch/last"; }

# time_step PRESET SEQUENCES LENGTH [CHANGES]
time_step() {
  local model=$1
  if is_toy; then model=$root/tests/golden/$(sed 's/[.-].*//; s/llama3/llama/' <<<"$1"); fi
  if is_toy && [[ $1 == gpt-oss* ]]; then model=$root/tests/golden/gpt_oss; fi
  if is_toy && [[ $1 == *-a3b ]]; then model=$root/tests/golden/qwen3_moe; fi
  if is_toy && [[ $1 == qwen3.5* ]]; then model=$root/tests/golden/qwen3_5_moe_text; fi
  # The other toys' sides are no multiples of 16.
  if is_toy && [[ ${4:-} == *FP8* ]]; then model=$root/tests/golden/gpt2; fi
  attempt "a step of $*" $(($3 >= 1 << 17 ? 1000 : $2 * $3 > 1 << 18 ? 240 : 100)) "$bin/$speed" "$model" "${@:2}"
  our_speed[$*]=$(tokens_per_second)
  quote '^lockstep: |The Hopper matmul|on the Hopper kernel'
}

# compare_with OUR_SPEED follows a peer's timing.
compare_with() {
  local theirs
  theirs=$(tokens_per_second)
  [[ -z $1 || -z $theirs ]] || conclude "" "Lockstep is $(awk "BEGIN {printf \"%.2f\", $1 / $theirs}") times that"
}

stage_hopper() {
  needs_gpu || return
  time_engine hopper
  time_engine hopper_fused
  attempt "the gated matmuls" 60 "$bin/lockstep" selftest --device cuda --only Gated
}

stage_selftest() { attempt "conformance suite" 120 "$bin/lockstep" selftest --device "$device" "${few_cases[@]}"; }

stage_speed() {
  for shape in "${shapes[@]}"; do
    read -ra words <<<"$shape"
    time_step "${words[@]}"
  done
  if has_fp8; then
    read -ra words <<<"${shapes[0]}"
    time_step "${words[@]}" "$fp8"
  fi
}

# The weights are random, so the experts' loads are more even than a real model's.
stage_experts() {
  needs_gpu || return
  local batch=(8 2048) cases=Grouped
  if is_toy; then batch=(1 16) cases=ExpertsCombine; fi
  attempt "the experts' kernels" 60 "$bin/lockstep" selftest --device cuda --only "$cases"
  time_step gpt-oss-20b "${batch[@]}" "model {lora {rank: 32}}"
  time_step qwen3-30b-a3b "${batch[@]}" "model {lora {rank: 8}}"
}

stage_qwen3_5() {
  needs_gpu || return
  local batch=(8 4096)
  if is_toy; then batch=(1 16); fi
  time_step qwen3.5-4b "${batch[@]}" "model {lora {}}"
}

stage_delta() {
  needs_gpu || return
  local cases=Delta
  if is_toy; then cases=DeltaRuleFromAState; fi
  attempt "the DeltaNet's kernels" 60 "$bin/lockstep" selftest --device cuda --only "$cases"
  attempt "the delta rule alone" 60 "$bin/attention-speed-cuda" delta_rule "${toy[@]}"
  quote '^delta_rule: '
}

# Each optional fusion on and off, with a model that has it. Each step's table of ops tells them apart.
stage_fusions() {
  needs_gpu || return
  local batch=(32 1024) fusion
  if is_toy; then batch=(1 16); fi
  for fusion in "tuning {fusion: FUSION_"{ALWAYS,NEVER}"}"; do
    time_step gpt2-124m "${batch[@]}" "$fusion"
    time_step qwen3-0.6b "${batch[@]}" "$fusion"
    if has_fp8; then time_step qwen3-0.6b "${batch[@]}" "$fusion $fp8"; fi
  done
  time_step gpt2-124m "${batch[@]}" "tuning {fusion: FUSION_NEVER residual_dtype: RESIDUAL_DTYPE_FP32}"
}

stage_jobs() {
  local filter='*bf16_on1*:*llama*_on1*:*lora_on1:OneGpuJob.*'
  if is_toy; then filter='*gpt2_bf16_on1*'; fi
  job_tests "one worker against PyTorch's losses" "$filter"
}

stage_parquet() {
  attempt "lockstep run on a Parquet file" 60 env LOCKSTEP_CACHE_DIR="$scratch/cache" \
    "$bin/lockstep" run "$scratch/job.yaml" --set "resources={device: $device, workers: 1}"
}

# With one GPU, two real ranks share it.
stage_ranks() {
  local filter='*bf16_on2*:*lora_on2:*PackedJob*:GpuCluster.*:*SameBits:*MovesBetween*:*FailsAlone*'
  if is_toy; then filter='*bf16_on2:GpuCluster.AKilled*:*EndsWithTheSameBits:*FailsAlone*'; fi
  job_tests "overlap, sharding, graphs, a killed rank and a rank that fails alone" "$filter" \
    LOCKSTEP_CHECK_SHARES_GPU=1
}

# An adapter on 8B at NeMo's shape, and 7B in full at llmq's.
stage_large() {
  needs_gpu || return
  local lora=(8 4096) full=(96 1024) torch_device=cuda ours
  if is_toy; then lora=(2 16) full=(2 16) torch_device=cpu; fi
  time_step llama3-8b "${lora[@]}" "model {lora {}}"
  ours=$(tokens_per_second)
  if "$python" -c "import peft, torch; torch.zeros(1, device='$torch_device')" 2>/dev/null; then
    attempt "the same in PEFT" 100 "$python" "$root/peft_step.py" "${lora[@]}" "$torch_device" "${toy[@]}"
    quote '^peft: '
    compare_with "$ours"
  else
    conclude skipped "$stage: $python has no peft for $torch_device"
  fi
  time_step qwen2.5-7b "${full[@]}" "optimizer {state: STATE_COMPACT}"
}

stage_run() {
  for job in "${runs[@]}"; do
    read -ra words <<<"$job"
    attempt "lockstep run on packed $job" 100 "$root/time-run" "$device" "${words[@]}"
    quote '^run: '
  done
}

# Whether NCCL's clusters of blocks find room beside a step's kernels. Lockstep asks for none.
stage_overlap() {
  if ((gpu_count < 2)); then
    conclude skipped "$stage: it needs two GPUs"
    return
  fi
  local job=(gpt2-124m $((16 * gpu_count)) 1024) size
  if is_toy; then job=(tiny "$gpu_count" 16); fi
  for size in 0 2 4; do
    attempt "NCCL_CGA_CLUSTER_SIZE=$size" 100 env NCCL_CGA_CLUSTER_SIZE=$size \
      "$root/time-run" cuda text "${job[@]}" "$gpu_count"
    quote '^overlap: '
  done
}

stage_engines() { needs_gpu && time_engine builtin && time_engine cudnn; }

stage_pytorch() {
  local torch_device=$device
  if is_toy; then torch_device=cpu; fi
  if ! "$python" -c "import torch; torch.zeros(1, device='$torch_device')" 2>/dev/null; then
    conclude skipped "$stage: $python has no torch for $torch_device"
    return
  fi
  for shape in "${shapes[@]}"; do
    read -ra words <<<"$shape"
    [[ -v our_speed[$shape] ]] || time_step "${words[@]}"
    for mode in compiled eager; do
      attempt "$mode, $shape" 150 "$python" "$root/pytorch_step.py" "${words[@]}" "$mode" "$torch_device" "${toy[@]}"
      quote '^pytorch '
      compare_with "${our_speed[$shape]}"
    done
  done
}

# The step of llmq's and llm.c's published benchmarks.
stage_llmq() {
  needs_gpu || return
  local batch=(512 1024)
  if is_toy; then batch=(2 16); fi
  time_step qwen2.5-1.5b "${batch[@]}"
  time_step gpt2-124m "${batch[@]}"
  has_fp8 || return
  time_step qwen2.5-1.5b "${batch[@]}" "$fp8"
  time_step qwen2.5-7b "${batch[@]}" "optimizer {state: STATE_COMPACT} $fp8"
}

# Neither model needs offloading at this length on 80 GB, so it is asked for.
stage_long() {
  needs_gpu || return
  local length=131072 tile=16384
  if is_toy; then length=32 tile=16; fi
  local changes="model {lora {}} tuning {tile_tokens: $tile offload: OFFLOAD_ACTIVATIONS}"
  time_step qwen2.5-1.5b 1 "$length" "$changes"
  # Each of its steps takes about a minute.
  if ((budget_seconds - SECONDS < 800)); then
    conclude skipped "$stage: llama3-8b needs more time. Run \`check --only $stage --seconds 1500\`."
    return
  fi
  time_step llama3-8b 1 "$length" "$changes"
}

stage_sanitizer() {
  local sanitizer
  needs_gpu || return
  if sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer); then
    # Nothing says how long it should take. It would count the API's errors that a library expects and handles.
    attempt "the suite under compute-sanitizer" "$budget_seconds" \
      "$sanitizer" --target-processes all --report-api-errors no --error-exitcode 1 \
      "$bin/lockstep" selftest --device cuda "${few_cases[@]}"
  else
    conclude skipped "$stage: compute-sanitizer is not on the PATH"
  fi
}

say "$("$bin/lockstep" --version), $(cat "$root/commit"), $(date -u +%FT%TZ)"
few_cases=()
cp "$root/tests/golden/squares.parquet" "$scratch"
cat >"$scratch/job.yaml" <<END
model: {preset: tiny}
data: {train: squares.parquet, tokenizer: bytes, sequence_length: 32}
training: {steps: 2, global_batch_size: 2}
output_dir: out
END
# The plan is for the GPUs that a job would get, and fails where it should get some but cannot.
gpu_count=0
if ! plan=$("$bin/lockstep" plan "$scratch/job.yaml" --set training.global_batch_size=64 --json 2>&1); then
  conclude FAILED "finding the GPUs: $plan"
  failures=1
elif [[ $plan != *'"hardware": "cpu"'* ]]; then
  gpu_count=$(sed -n 's/^ *"workers": *\([0-9]*\).*/\1/p' <<<"$plan")
fi
if ((gpu_count > 0)); then
  device=cuda speed=step-speed-cuda shapes=("qwen2.5-1.5b 32 2048" "gpt2-124m 64 1024")
  runs=("text gpt2-124m 64 1024" "chats smollm2-135m 32 2048")
  say "$(nvidia-smi --query-gpu=name,driver_version,memory.total,power.limit --format=csv 2>&1)"
else
  device=cpu speed=step-speed shapes=("gpt2-124m 2 128") runs=("text tiny 8 256" "chats tiny 8 256")
  say "No GPU can be used, so this checks the CPU back end."
fi
if is_toy; then
  shapes=("qwen2.5-1.5b 2 16" "gpt2-124m 2 16") runs=("text tiny 1 32" "chats tiny 1 64")
  few_cases=(--only AttentionWithGroups)
fi

declare -A our_speed
for stage in "${stages[@]}"; do "stage_$stage"; done

say "" "== Summary, after $SECONDS s" "${summary[@]}"
echo "The report is $report."
((failures == 0))
