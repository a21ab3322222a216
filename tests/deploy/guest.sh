#!/usr/bin/env bash
# A Debian 12 guest under QEMU, with no network device. The checks that need a
# real init system source this.
set -euo pipefail
# shellcheck source=tests/deploy/bare_root.sh
source "$(dirname "${BASH_SOURCE[0]}")/bare_root.sh"

# shellcheck disable=SC2034
packages=${1:-$repository/build/packages}
(($# > 0)) || "$repository/scripts/package.sh"
"$repository/scripts/install-packages.sh" guest

install_in_guest() { install_in_root systemd-sysv dbus udev jq linux-image-cloud-amd64 "$@"; }

# Runs the script at each boot, and powers off when it ends. It must print "Passed".
boot_guest() {
  install "$1" "$root/root/check.sh"
  echo guest >"$root/etc/hostname"
  echo "127.0.0.1 localhost guest" >"$root/etc/hosts"
  : >"$root/etc/resolv.conf"
  cat >"$root/etc/systemd/system/check.service" <<'UNIT'
[Unit]
SuccessAction=poweroff
FailureAction=poweroff
After=multi-user.target
[Service]
Environment=HOME=/root
ExecStart=/root/check.sh
StandardOutput=file:/dev/ttyS1
[Install]
WantedBy=graphical.target
UNIT
  systemctl --quiet --root="$root" enable check.service
  mke2fs -q -t ext4 -d "$root" "$work/disk" 12G
  # Emulated, because most machines that run this are guests themselves.
  timeout 3600 qemu-system-x86_64 -accel tcg -cpu Nehalem -smp 2 -m 4G \
    -nodefaults -nic none -display none \
    -drive "file=$work/disk,format=raw,if=virtio" \
    -kernel "$root/vmlinuz" -initrd "$root/initrd.img" -append 'root=/dev/vda rw console=ttyS0' \
    -serial "file:$work/console" -serial stdio </dev/null | tee "$work/output" || true
  grep -q '^Passed' "$work/output" && return
  tail -n 40 "$work/console" >&2
  return 1
}
