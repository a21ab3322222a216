#!/usr/bin/env bash
# Trains the same model on the same cores in Lockstep and in PyTorch, and prints both.
# Usage: bench/run.sh [--help]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

"$root/scripts/build.sh"
"$root/scripts/python.sh" peer "$root/bench/compare_speed.py" "$@"
