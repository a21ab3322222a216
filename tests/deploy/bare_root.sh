#!/usr/bin/env bash
# A bare Debian 12 in $root, inside a scratch folder $work that goes when the
# script ends. The checks that must not lean on this machine's packages source this.
set -euo pipefail
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
if ((EUID != 0)); then
  echo "debootstrap needs root. Run this with sudo." >&2
  exit 1
fi

"$repository/scripts/install-packages.sh" bootstrap
work=$(mktemp -d -t lockstep-root-XXXXXX)
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root
debootstrap --variant=minbase bookworm "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} | tail -n 1
# As Debian's installer and its images do.
echo "deb http://deb.debian.org/debian-security bookworm-security main" >>"$root/etc/apt/sources.list"
echo "127.0.0.1 localhost" >"$root/etc/hosts"
cp -r /etc/apt/apt.conf.d/. "$root/etc/apt/apt.conf.d"

# in_root [BWRAP_OPTION...] COMMAND [ARGUMENT...]
# Its mounts and processes end with the command. No init system is started.
in_root() {
  # The /proc that bwrap makes is partly covered, which stops tests from mounting their own.
  unshare --fork --pid --kill-child --mount-proc \
    bwrap --bind "$root" / --bind /proc /proc --dev /dev --chmod 1777 /dev/shm --bind /sys /sys \
    --chdir / --cap-add ALL --clearenv --setenv PATH /usr/sbin:/usr/bin --setenv HOME /root \
    --setenv DEBIAN_FRONTEND noninteractive "$@"
}

# Takes dependencies as a package spells them.
install_in_root() {
  in_root apt-get update -qq
  in_root apt-get satisfy -y -qq --no-install-recommends "$@" >/dev/null
}
