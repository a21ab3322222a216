#!/usr/bin/env bash
# Checks the layout and lint of all C++, shell and Python in the repository.
# clang-tidy reads only what a change can reach: see scripts/reached.py.
set -euo pipefail
cd "$(dirname "$0")/.."

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

scripts/install-packages.sh lint
files '*.cc' '*.cu' '*.h' '*.proto' | xargs -0 clang-format-14 --dry-run --Werror
files '*.sh' '*.sbatch' .ci/run | xargs -0 shellcheck
scripts/python.sh lint -m ruff check --quiet
scripts/python.sh lint -m ruff format --check --quiet
files '*.py' | xargs -0 scripts/python.sh lint -m mypy --no-error-summary

# Every file is linted as the build compiles it, which is mostly in groups. From
# version 22, clang-tidy skips other people's headers, which halves its time.
scripts/install-cuda.sh test
scripts/build.sh lockstep_services generated_test_sources
# Huge pages speed up the walks over syntax trees.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
python3 scripts/reached.py | cut -f2 |
  xargs -r -d '\n' -n 1 -P "$(nproc)" clang-tidy-22 -p build --config-file=.clang-tidy --quiet \
    2> >(grep -v 'warnings\? generated' >&2)
echo "Lint is clean."
