#!/usr/bin/env bash
# Installs missing packages and builds build/bin/lockstep, or the named targets.
# Usage: [PRESET=default|asan|tsan] scripts/build.sh [TARGET...]
set -euo pipefail
cd "$(dirname "$0")/.."

preset=${PRESET:-default}
scripts/install-packages.sh build
# Warnings fail only CI, so that a newer compiler's do not stop a user.
cmake --preset "$preset" --log-level=WARNING -DLOCKSTEP_WERROR="${CI:-false}" >&2
cmake --build --preset "$preset" --parallel "$(nproc)" --target "${@:-lockstep}" >&2
