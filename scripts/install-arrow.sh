#!/usr/bin/env bash
# Fetches Apache Arrow's C++ libraries, which Debian 12 lacks, from Apache's own
# package on PyPI into ~/.cache/lockstep/arrow. CMake looks there.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

package=pyarrow==27.0.0
folder=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/arrow
[[ $(cat "$folder/packages.txt" 2>/dev/null) != "$package" ]] || exit 0
"$scripts/install-packages.sh" python
rm -rf "$folder"
python3 -m venv "$folder/pip"
"$folder/pip/bin/pip" install --quiet --disable-pip-version-check --no-compile --no-deps \
  --only-binary :all: --target "$folder/wheels" "$package" >&2
echo "$package" >"$folder/packages.txt"
