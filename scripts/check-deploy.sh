#!/usr/bin/env bash
# The checks of deployment that are too slow or too heavy for CI.
#   ci          times .ci/run in a bare Debian 12 root (needs root)
#   deb         installs the .deb in a bare Debian 12 root, and trains there (needs root)
#   clone       installs a fresh clone to a prefix, deletes the clone, and trains
#   kubernetes  has a real API server judge the Helm chart
#   systemd     boots a guest, where a job goes through a stop, a reboot and a power cut (needs root)
#   kubelet     runs the image and the chart on a Kubernetes of one node, in a guest (needs root)
#   mlflow      tracks a sweep in a real MLflow server
#   slurm       has a real Slurm time out and preempt a job on two nodes (needs root)
# Usage: scripts/check-deploy.sh CHECK [ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-} in
  ci | deb | clone | systemd | kubelet) exec "tests/deploy/check_$1.sh" "${@:2}" ;;
  mlflow)
    scripts/install-packages.sh test
    scripts/build.sh lockstep faults
    MLFLOW_DISABLE_TELEMETRY=true exec scripts/python.sh mlflow -B tests/tracking/check_mlflow.py "${@:2}"
    ;;
  slurm)
    scripts/install-packages.sh slurm
    scripts/build.sh lockstep faults
    exec python3 -B tests/deploy/check_slurm.py "${@:2}"
    ;;
  kubernetes)
    scripts/install-packages.sh build
    PATH+=:$(scripts/install-tools.sh kubernetes)
    exec scripts/python.sh test -B tests/deploy/check_kubernetes.py "${@:2}"
    ;;
  *)
    echo "Usage: $0 ci|deb|clone|kubernetes|systemd|kubelet|mlflow|slurm" >&2
    exit 2
    ;;
esac
