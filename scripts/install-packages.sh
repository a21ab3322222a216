#!/usr/bin/env bash
# Installs whatever is missing of the named groups of Debian or Ubuntu packages.
# Usage: scripts/install-packages.sh build|test|package|bootstrap|guest|image|slurm|lint|python|fuzz...
set -euo pipefail

declare -A groups=(
  [build]="ca-certificates ccache cmake g++ iproute2 ninja-build pkg-config python3
    protobuf-compiler protobuf-compiler-grpc libabsl-dev libcli11-dev libcurl4-openssl-dev
    libfmt-dev libgloo-dev libmicrohttpd-dev libgmock-dev libgrpc++-dev libgtest-dev libhwy-dev
    libprotobuf-dev libsimde-dev libspdlog-dev libsqlite3-dev libssl-dev
    libpcre2-dev libutf8proc-dev libxxhash-dev libyaml-cpp-dev libzstd-dev
    nlohmann-json3-dev libboost-context-dev zlib1g-dev libsystemd-dev prometheus-cpp-dev
    libtinyxml2-dev"
  [test]="bubblewrap chromium chromium-driver curl fish fonts-dejavu-core git strace systemd zsh"
  [bootstrap]="bubblewrap debootstrap"
  [guest]="e2fsprogs qemu-system-x86 systemd"
  [image]="buildah catatonit"
  [slurm]="slurm-client slurmctld slurmd"
  [package]="dpkg-dev file"
  [lint]="clang-format-14 clang-tidy-22 git libclang-rt-22-dev shellcheck"
  [python]="python3-venv"
  [fuzz]="clang libclang-rt-dev"
)

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu, so install the packages listed in $0 yourself." >&2
  exit 0
fi

missing=()
for group in "$@"; do
  for package in ${groups[$group]}; do
    if ! dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed'; then
      missing+=("$package")
    fi
  done
done
((${#missing[@]} > 0)) || exit 0

as_root=()
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "Run this as root, then try again: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo)
fi
echo "Installing ${missing[*]}" >&2
"${as_root[@]}" apt-get update -qq >&2
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
