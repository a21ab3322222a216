#!/usr/bin/env bash
# Runs Python in an environment with one set of requirements, which is made on
# first use. Only some tests, comparisons, benchmarks and linters need it.
# Usage: scripts/python.sh peer|lint|test|mlflow ARGUMENTS...
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

requirements=$scripts/requirements-$1.txt
environment=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/$1
shift
mkdir -p "$environment"
# Tests that start together must not all make it.
{
  flock 9
  if ! cmp -s "$requirements" "$environment/requirements.txt"; then
    "$scripts/install-packages.sh" python
    python3 -m venv "$environment"
    "$environment/bin/pip" install --quiet --disable-pip-version-check -r "$requirements" >&2
    cp "$requirements" "$environment/requirements.txt"
  fi
} 9>"$environment.lock"
PYTHONPATH=$scripts/../tests/peer:$scripts/../tests/cluster exec "$environment/bin/python" "$@"
