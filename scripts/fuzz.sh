#!/usr/bin/env bash
# Runs each parser's libFuzzer target under AddressSanitizer and
# UndefinedBehaviorSanitizer. Findings and corpora stay in build/fuzz.
# Usage: scripts/fuzz.sh [SECONDS_EACH [NAME...]]
set -euo pipefail
cd "$(dirname "$0")/.."

declare -A seeds=(
  [job_file]="config/examples/*.yaml tests/golden/*/config.json"
  [records]="tests/golden/chats.jsonl"
  [safetensors]="tests/stored/v1/start/model.safetensors"
  [shard]="tests/golden/tokens.bin"
  [template]="tests/chat/templates/*"
  [tokenizer]="tests/tokenizer/golden/*/tokenizer.json"
)
seconds=${1:-60}
names=("${@:2}")
((${#names[@]} > 0)) || names=("${!seeds[@]}")

scripts/install-packages.sh fuzz
PRESET=fuzz scripts/build.sh "${names[@]/%/_fuzz}"
for name in "${names[@]}"; do
  corpus=build/fuzz/corpus/$name
  mkdir -p "$corpus"
  for seed in ${seeds[$name]}; do cp "$seed" "$corpus/${seed//\//-}"; done
  echo "$name:"
  # Protobuf's library is not instrumented, so its containers' marks are wrong.
  ASAN_OPTIONS=detect_container_overflow=0 "build/fuzz/bin/${name}_fuzz" "$corpus" \
    -max_total_time="$seconds" -timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1 \
    -artifact_prefix="build/fuzz/$name-"
done
