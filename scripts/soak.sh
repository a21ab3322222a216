#!/usr/bin/env bash
# Injects seeded faults into a real cluster's jobs, and holds each to an undisturbed run.
# Usage: scripts/soak.sh [--faults N] [--seed N] [--steps N]
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/build.sh lockstep faults
exec python3 -B tests/cluster/soak.py "$@"
