#!/usr/bin/env bash
# Makes build/lockstep-bundle.tar.gz: Lockstep and its GPU check, with every
# library but NVIDIA's. It runs from any folder, with no root and no network.
set -euo pipefail
cd "$(dirname "$0")/.."

programs=(lockstep lockstep-worker lockstep-worker-cuda step-speed step-speed-cuda gpu_jobs_test)
scripts/install-cuda.sh
scripts/build.sh "${programs[@]}"

root=build/lockstep-bundle
rm -rf "$root"
mkdir -p "$root"/{bin,lib,libexec,tests}
for program in "${programs[@]}"; do
  strip -o "$root/libexec/$program" "build/bin/$program"
  install scripts/bundle/launch.sh "$root/bin/$program"
done

needed=$(ldd "${programs[@]/#/build/bin/}")
sed -n 's/.* => \(.*\) (0x.*/\1/p' <<<"$needed" | sort -u | grep -Ev '/lib(cudart|cublas|nccl|nv)[^/]*$' |
  xargs -d '\n' cp -L -t "$root/lib"
loader=$(sed -n 's/^\s*\(\/.*\/ld-linux[^ ]*\) (0x.*/\1/p' <<<"$needed" | sort -u)
cp -L "$loader" "$root/bin/ld.so"
# NVIDIA's libraries want these parts of the C library, which must match it.
for part in libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1; do
  cp -L "$(dirname "$(readlink -f "$loader")")/$part" "$root/lib"
done

install scripts/bundle/check.sh "$root/check"
cp -r tests/golden "$root/tests"
cp -r bench/step/pytorch_step.py config/examples docs LICENSE "$root"
git describe --always --dirty >"$root/commit" 2>/dev/null || echo unknown >"$root/commit"
tar -C build -czf "$root.tar.gz" --owner=0 --group=0 lockstep-bundle
echo "$root.tar.gz ($(du -m "$root.tar.gz" | cut -f1) MiB). Unpack it, and run lockstep-bundle/check."
