#!/usr/bin/env bash
# Trains a tiny model of each family in Lockstep and in PyTorch and PEFT, live, and
# compares them. With a model's name or folder, compares that model's loss.
# Usage: scripts/compare.sh [MODEL [--text FILE]]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

"$root/scripts/build.sh"
if (($# > 0)); then exec "$root/scripts/python.sh" peer "$root/tests/peer/compare_real_model.py" "$@"; fi
"$root/scripts/python.sh" peer "$root/tests/peer/compare_training.py"
"$root/scripts/python.sh" peer "$root/tests/peer/compare_adapters.py"
"$root/scripts/python.sh" peer "$root/tests/peer/compare_experts.py"
"$root/scripts/python.sh" peer "$root/tests/peer/compare_gemma4.py"
"$root/scripts/python.sh" peer "$root/tests/peer/compare_qwen3_5.py"
"$root/scripts/python.sh" peer "$root/tests/peer/compare_datasets.py"
