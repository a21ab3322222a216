#!/usr/bin/env bash
# Makes build/lockstep-bundle.tar.gz, and the same as a smaller .tar.xz: Lockstep and its
# GPU check, with every library but NVIDIA's. It runs from any folder, with no root and no network.
set -euo pipefail
cd "$(dirname "$0")/.."

programs=(lockstep lockstep-tables lockstep-worker lockstep-worker-cuda attention-speed-cuda
  step-speed step-speed-cuda gpu_jobs_test)
readonly most_mib=50
scripts/install-cuda.sh
scripts/build.sh "${programs[@]}"

root=build/lockstep-bundle
rm -rf "$root"
scripts/bundle/assemble.sh "$root" "${programs[@]/#/build/bin/}"
# Three programs hold the same kernels, which a window of 64 MiB stores once.
export XZ_OPT=-9
for archive in "$root".tar.{gz,xz}; do
  tar -C build -caf "$archive" --sort=name --owner=0 --group=0 lockstep-bundle
  mib=$(du -m "$archive" | cut -f1)
  echo "$archive ($mib MiB)"
done
echo "Unpack either, and run lockstep-bundle/check."
if ((mib >= most_mib)); then
  echo "The smaller must stay under $most_mib MiB." >&2
  exit 1
fi
