#!/usr/bin/env bash
# Checks the layout and lint of all C++, shell and Python in the repository.
set -euo pipefail
cd "$(dirname "$0")/.."

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

scripts/install-packages.sh lint
files '*.cc' '*.h' '*.proto' | xargs -0 clang-format-14 --dry-run --Werror
files '*.sh' .ci/run | xargs -0 shellcheck
scripts/python.sh lint -m ruff check --quiet
scripts/python.sh lint -m ruff format --check --quiet
files '*.py' | xargs -0 scripts/python.sh lint -m mypy --no-error-summary

# clang-tidy needs the generated headers. The largest files start first.
scripts/build.sh lockstep_services
files '*.cc' | xargs -0 ls -S --zero |
  xargs -0 -n 1 -P "$(nproc)" clang-tidy-14 -p build --quiet 2> >(grep -v 'warnings\? generated' >&2)
echo "Lint is clean."
