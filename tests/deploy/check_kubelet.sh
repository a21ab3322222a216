#!/usr/bin/env bash
# Builds the image, and runs the chart on a one-node Kubernetes in a guest.
# Usage: check_kubelet.sh [FOLDER]    (of packages; default: builds them)
set -euo pipefail
here=$(dirname "$0")
# shellcheck source=tests/deploy/guest.sh
source "$here/guest.sh"

"$repository/scripts/install-packages.sh" image
tools=$("$repository/scripts/install-tools.sh" kubelet)
export BUILDAH_ISOLATION=chroot
builder() { buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs "$@"; }
# image_of FOLDER NAME [OPTION...]
image_of() {
  local container
  container=$(builder from scratch)
  builder add --quiet "$container" "$1" / >/dev/null
  builder config "${@:3}" "$container"
  builder commit --quiet --rm "$container" "$2" >/dev/null
}

# No registry is needed: the bare root stands in for the base image, and the
# packages for the Dockerfile's first stage.
image_of "$root" docker.io/library/debian:12-slim --env PATH=/usr/sbin:/usr/bin
mkdir -p "$work"/built/{nvidia,src/build/packages} "$work/pause"
cp "$packages"/lockstep_*.deb "$work/built/src/build/packages"
image_of "$work/built" localhost/built --env PATH=/usr/bin
{ echo "FROM localhost/built AS build" && sed -n '/^FROM debian:12-slim$/,$p' "$repository/deploy/Dockerfile"; } >"$work/Dockerfile"
builder build --quiet --pull-never --build-arg CUDA=OFF -t localhost/lockstep:check -f "$work/Dockerfile" "$work/pause" >/dev/null
cp /usr/bin/catatonit "$work/pause"
image_of "$work/pause" localhost/pause:check --entrypoint '["/catatonit", "-P"]'
for name in lockstep pause; do
  builder push --quiet "localhost/$name:check" "docker-archive:$root/root/$name.tar:localhost/$name:check"
done

install_in_guest containerd containernetworking-plugins conntrack dnsmasq-base iproute2 iptables kmod openssl
for tool in etcd helm kubectl kubelet kube-{apiserver,controller-manager,proxy,scheduler}; do
  cp "$tools/$tool" "$root/usr/local/bin"
done
cp -r "$repository/deploy/helm/lockstep" "$root/root/chart"
boot_guest "$here/in_kubelet_guest.sh"
