#!/usr/bin/env bash
# Times .ci/run on a clone of HEAD, in a bare Debian 12 root that has only git.
# Arguments go to .ci/run.
set -euo pipefail
# shellcheck source=tests/deploy/bare_root.sh
source "$(dirname "$0")/bare_root.sh"

install_in_root git ca-certificates
# A site's own authorities, behind which its package mirrors may stand.
cp -r /usr/local/share/ca-certificates/. "$root/usr/local/share/ca-certificates"
in_root update-ca-certificates >/dev/null
git clone --quiet --no-hardlinks "$repository" "$root/root/lockstep"

SECONDS=0
in_root /root/lockstep/.ci/run "$@"
echo "Passed in $SECONDS s on $(nproc) cores."
