#!/usr/bin/env bash
# Builds and runs every test. Where a change can reach them, the kernels' and the
# parsers' tests also run under AddressSanitizer and UndefinedBehaviorSanitizer,
# and the step loop's, the coordinator's and the agent's under ThreadSanitizer:
# see scripts/reached.py.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install-packages.sh build package python test
scripts/install-cuda.sh test
[[ -n ${LOCKSTEP_TEST_EVERYTHING:-} ]] || export FEW_ARCHITECTURES=ON
# Only the tests need these, so they are fetched during the build.
{ scripts/install-tools.sh test >/dev/null && scripts/python.sh test -c ''; } &
scripts/build.sh all
wait $!
PATH+=:$(scripts/install-tools.sh test)

targets=$(python3 scripts/reached.py | cut -f1)
reaches() { grep -qxE "(lockstep_)?($1)" <<<"$targets"; }
under_asan=()
if reaches 'kernels|reference|conformance|cpu|kernels_test'; then under_asan+=(kernels_test); fi
for parser in base chat config data records safetensors tokenizer; do
  if reaches "base|${parser/data/data|batches}|${parser}_test"; then under_asan+=("${parser}_test"); fi
done
under_tsan=()
if reaches 'kernels|cpu|comm|engine|batches|step_loop_test'; then under_tsan+=(step_loop_test); fi
if reaches 'base|access|cluster|monitor|tracking|server|server_test|agent_test'; then
  under_tsan+=(server_test agent_test)
fi
# The emulated kernels are no shipped code, so one run of them is enough.
left_out='^$'
if reaches 'kernels|reference|conformance|cuda_host|emulated_kernels|harness|cuda_kernels_test'; then
  under_asan+=(cuda_kernels_test)
  left_out='^cuda_kernels_test$'
fi

# Many of them wait more than they compute.
ctest --preset default --parallel "$((2 * $(nproc)))" --label-exclude "$left_out"

# These sanitizer runtimes cannot start under some kernels' address randomisation.
fixed_addresses=(setarch "$(uname -m)" --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()
# sanitize PRESET PROGRAM...
sanitize() {
  PRESET=$1 scripts/build.sh "${@:2}"
  local IFS='|'
  "${fixed_addresses[@]}" ctest --preset "$1" --parallel "$(nproc)" --label-regex "^(${*:2})\$"
}
if ((${#under_asan[@]} > 0)); then sanitize asan "${under_asan[@]}"; fi
if ((${#under_tsan[@]} > 0)); then sanitize tsan "${under_tsan[@]}"; fi
