#!/usr/bin/env bash
# Installs programs that Debian lacks from conda-forge, and prints the folder to
# add to PATH. With no micromamba it installs nothing, and the tests that need
# them report themselves skipped unless they are on the PATH already.
# Usage: scripts/install-tools.sh test|kubernetes|kubelet
set -euo pipefail

declare -A groups=(
  [test]="grpcurl kubernetes-helm seaweedfs"
  [kubernetes]="etcd kubernetes-client kubernetes-helm kubernetes-server"
  [kubelet]="etcd kubernetes-client kubernetes-helm kubernetes-node kubernetes-server"
)
read -ra packages <<<"${groups[$1]}"
folder=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/tools/$1

if command -v micromamba >/dev/null && [[ $(cat "$folder/packages.txt" 2>/dev/null) != "${packages[*]}" ]]; then
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
    "${packages[@]}" >&2
  echo "${packages[*]}" >"$folder/packages.txt"
fi
echo "$folder/bin"
