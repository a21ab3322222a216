#!/usr/bin/env bash
# Installs missing packages and builds build/bin/lockstep, or the named targets.
# On a machine with an NVIDIA driver, it also fetches what CUDA needs.
# Usage: [PRESET=default|asan|tsan] [FEW_ARCHITECTURES=ON] scripts/build.sh [TARGET...]
set -euo pipefail
cd "$(dirname "$0")/.."

preset=${PRESET:-default}
scripts/install-packages.sh build
scripts/install-arrow.sh
if command -v nvidia-smi >/dev/null; then scripts/install-cuda.sh; fi
cmake --preset "$preset" -DLOCKSTEP_FEW_ARCHITECTURES="${FEW_ARCHITECTURES:-OFF}" \
  --log-level=WARNING >/dev/null
cmake --build --preset "$preset" --parallel "$(nproc)" --target "${@:-lockstep}" >&2
