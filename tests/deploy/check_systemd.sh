#!/usr/bin/env bash
# Installs the .deb under real systemd, in a guest, and disturbs a job there.
# Usage: check_systemd.sh [FOLDER]    (of packages; default: builds them)
set -euo pipefail
here=$(dirname "$0")
# shellcheck source=tests/deploy/guest.sh
source "$here/guest.sh"

cp "$packages"/lockstep_*.deb "$root/root/lockstep.deb"
install_in_guest "$(dpkg-deb --field "$root/root/lockstep.deb" Depends)"
boot_guest "$here/in_systemd_guest.sh"
