#!/usr/bin/env bash
# Fetches what the CUDA back end builds with and this machine lacks, from
# NVIDIA's own packages on PyPI, into ~/.cache/lockstep/nvidia. CMake looks there
# after CUDA_HOME, PATH and /usr/local/cuda. It needs no driver and no GPU.
# With `test`, it also fetches what only the tests use.
# Usage: scripts/install-cuda.sh [test]
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

# fetch FOLDER PACKAGE...
fetch() {
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/$1
  shift
  [[ $(cat "$folder/packages.txt" 2>/dev/null) != "$*" ]] || return 0
  "$scripts/install-packages.sh" python
  rm -rf "$folder"
  python3 -m venv "$folder/pip"
  "$folder/pip/bin/pip" install --quiet --disable-pip-version-check --no-compile --no-deps \
    --target "$folder/wheels" "$@" >&2
  echo "$*" >"$folder/packages.txt"
}

cudnn=nvidia-cudnn-cu13==9.29.0.40
# cuDNN's frontend, nvml.h and a disassembler.
packages=(nvidia-cudnn-frontend==1.35.1 nvidia-nvml-dev==13.0.87
  nvidia-cuda-cuobjdump==13.2.86 nvidia-cuda-nvdisasm==13.2.86)
test_packages=(nvidia-cutlass==4.2.0.0)

nvcc=$(PATH=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin command -v nvcc || true)
has_header() { [[ -e ${nvcc%/bin/nvcc}/include/$1 || -e /usr/include/$1 ]]; }
if [[ -z $nvcc ]]; then
  packages+=(nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88
    nvidia-cuda-cccl==13.0.85 nvidia-cuda-runtime==13.0.96 nvidia-cuda-nvrtc==13.0.88
    nvidia-nvtx==13.0.85 nvidia-cublas==13.1.0.3 nvidia-nccl-cu13==2.28.9 "$cudnn")
else
  major=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\)\..*/\1/p')
  has_header nccl.h || packages+=("nvidia-nccl-cu$major==2.28.9")
  test_packages+=("${cudnn/cu13/cu$major}")
fi

fetch nvidia "${packages[@]}"
[[ ${1:-} != test ]] || fetch nvidia-test "${test_packages[@]}"
