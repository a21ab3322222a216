#!/usr/bin/env bash
# Runs Python in an environment with one set of requirements, which is made on
# first use. Only comparisons, benchmarks and linters need it.
# Usage: scripts/python.sh peer|lint ARGUMENTS...
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

requirements=$scripts/requirements-$1.txt
environment=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/$1
shift
if ! cmp -s "$requirements" "$environment/requirements.txt"; then
  "$scripts/install-packages.sh" python
  python3 -m venv "$environment"
  "$environment/bin/pip" install --quiet -r "$requirements" >&2
  cp "$requirements" "$environment/requirements.txt"
fi
PYTHONPATH=$scripts/../tests/peer exec "$environment/bin/python" "$@"
