#!/usr/bin/env bash
# Fetches what the CUDA back end builds with and this machine lacks, from
# NVIDIA's own packages on PyPI, into ~/.cache/lockstep/nvidia. CMake looks there
# after CUDA_HOME, PATH and /usr/local/cuda. It needs no driver and no GPU.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

folder=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/nvidia
# cuDNN's frontend, and what the tests need: nvml.h and a disassembler.
packages=(nvidia-cudnn-frontend==1.23.0 nvidia-nvml-dev==13.0.87
  nvidia-cuda-cuobjdump==13.2.86 nvidia-cuda-nvdisasm==13.2.86)

nvcc=$(PATH=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin command -v nvcc || true)
has_header() { [[ -e ${nvcc%/bin/nvcc}/include/$1 || -e /usr/include/$1 ]]; }
if [[ -z $nvcc ]]; then
  packages+=(nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88
    nvidia-cuda-cccl==13.0.85 nvidia-cuda-runtime==13.0.96 nvidia-cuda-nvrtc==13.0.88
    nvidia-nvtx==13.0.85 nvidia-cublas==13.1.0.3 nvidia-nccl-cu13==2.28.9
    nvidia-cudnn-cu13==9.19.0.56)
elif ! has_header nccl.h; then
  major=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\)\..*/\1/p')
  packages+=("nvidia-nccl-cu$major==2.28.9")
fi

[[ $(cat "$folder/packages.txt" 2>/dev/null) != "${packages[*]}" ]] || exit 0
"$scripts/install-packages.sh" python
rm -rf "$folder"
python3 -m venv "$folder/pip"
"$folder/pip/bin/pip" install --quiet --no-deps --target "$folder/wheels" "${packages[@]}" >&2
echo "${packages[*]}" >"$folder/packages.txt"
