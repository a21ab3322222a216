#!/usr/bin/env bash
# Installs missing packages and builds build/bin/lockstep, or the named targets.
# Usage: [PRESET=default|asan|tsan] scripts/build.sh [TARGET...]
set -euo pipefail
cd "$(dirname "$0")/.."

preset=${PRESET:-default}
scripts/install-packages.sh build
cmake --preset "$preset" --log-level=WARNING >/dev/null
cmake --build --preset "$preset" --parallel "$(nproc)" --target "${@:-lockstep}" >&2
