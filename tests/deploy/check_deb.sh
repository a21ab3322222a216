#!/usr/bin/env bash
# Installs the .deb files in a bare Debian 12 root, trains there as the services'
# own users, and purges them.
# Usage: check_deb.sh [FOLDER]    (of packages; default: builds them)
set -euo pipefail
here=$(dirname "$0")
# shellcheck source=tests/deploy/bare_root.sh
source "$here/bare_root.sh"

(($# > 0)) || "$repository/scripts/package.sh"
cp "${1:-$repository/build/packages}"/*.deb "$here/train_as_services.sh" "$root/tmp"

in_root bash -euc 'apt-get update -qq
  apt-get install -y -qq --no-install-recommends /tmp/*.deb >/dev/null'
in_root --unshare-net bash /tmp/train_as_services.sh
in_root bash -euc 'apt-get install -y -qq --reinstall /tmp/*.deb >/dev/null
  apt-get purge -y -qq lockstep >/dev/null
  test ! -e /usr/bin/lockstep -a ! -e /etc/default/lockstep-agent -a ! -e /var/lib/lockstep
  test -s /srv/lockstep/out/model/model.safetensors'
echo "Passed: it installs, trains, reinstalls and purges in a bare root."
