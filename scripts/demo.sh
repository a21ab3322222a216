#!/usr/bin/env bash
# Trains a small model on two workers for about a minute, and prints a sample.
# Usage: scripts/demo.sh [TEXT_FILE]    (default: this repository's manual)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

settings=()
if (($# > 1)) || { (($# == 1)) && [[ ! -e $1 ]]; }; then
  echo "Usage: $0 [TEXT_FILE], with a file that exists. Got: $*" >&2
  exit 2
elif (($# == 1)); then
  settings+=(--set "data.train='${1//\'/\'\'}'")
fi

"$root/scripts/build.sh"
mkdir -p "$root/runs"
output=$(mktemp -d "$root/runs/demo-XXXXXX")
"$root/build/bin/lockstep" run "$root/config/examples/tiny.yaml" "${settings[@]}" \
  --set "output_dir='${output//\'/\'\'}'"
printf '\nA sample from it:\n\n' >&2
"$root/build/bin/lockstep" sample "$output/model" --prompt "The " --max-tokens 400
