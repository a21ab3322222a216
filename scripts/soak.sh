#!/usr/bin/env bash
# Injects seeded faults into a real cluster's jobs, and holds each to an undisturbed run.
# With --bucket their files are in SeaweedFS, which is killed and slowed too.
# Usage: scripts/soak.sh [--bucket] [--faults N] [--seed N] [--steps N]
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/build.sh lockstep faults
if [[ ${1:-} == --bucket ]]; then
  PATH+=:$(scripts/install-tools.sh test)
  exec python3 -B tests/cluster/bucket_soak.py "${@:2}"
fi
exec python3 -B tests/cluster/soak.py "$@"
