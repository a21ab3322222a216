#!/usr/bin/env bash
# Measures the cluster: see docs/performance.md.
# Usage: bench/cluster.sh recovery | stall [--set KEY=VALUE]... | simulate [SEED [USERS]] | load [SECONDS]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

case ${1:-} in
  simulate | load)
    "$root/scripts/build.sh" cluster-scale
    exec "$root/build/bin/cluster-scale" "$@"
    ;;
  *)
    "$root/scripts/build.sh"
    PYTHONPATH=$root/tests/cluster exec python3 -B "$root/bench/recovery.py" "$@"
    ;;
esac
