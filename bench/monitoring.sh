#!/usr/bin/env bash
# Measures what monitoring costs a step: see docs/performance.md.
# Usage: bench/monitoring.sh [--seconds N] [--set KEY=VALUE]...
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

"$root/scripts/build.sh" lockstep lockstep_fake_nvml
LOCKSTEP_FAKE_NVML=$root/build/tests/harness/nvml PYTHONPATH=$root/tests/cluster:$root/tests/monitor \
  exec python3 -B "$root/bench/monitoring.py" "$@"
