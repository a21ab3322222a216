#!/usr/bin/env bash
# Times the refusal of oversized inputs, and measures each reader's memory at two
# sizes: see docs/performance.md. It writes up to 1 GB under TMPDIR.
# Usage: bench/input_limits.sh [refusals|growth] [--usual-mib N]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

"$root/scripts/build.sh" lockstep
exec "$root/scripts/python.sh" test -B "$root/bench/input_limits.py" "$@"
