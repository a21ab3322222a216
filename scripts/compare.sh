#!/usr/bin/env bash
# Trains a tiny model of each family in Lockstep and in PyTorch, live, and
# compares them. With a model's name or folder, compares that model's loss.
# Usage: scripts/compare.sh [MODEL [--text FILE]]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

"$root/scripts/build.sh"
script=compare_training.py
(($# == 0)) || script=compare_real_model.py
"$root/scripts/python.sh" peer "$root/tests/peer/$script" "$@"
