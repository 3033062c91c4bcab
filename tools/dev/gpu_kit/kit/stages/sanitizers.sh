#!/usr/bin/env bash
# Runs the kernels under compute-sanitizer's four tools.
# Needs: compute-sanitizer.
# Limit: 240 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

need_command compute-sanitizer
filter='CudaStep.*:CudaRule.*:CudaGradients.*:CudaCast.*:SameBits.ForAny*:*RecipeWeights.AreTheCast*:*RecipeWeights.Gradients*'
tools=(memcheck racecheck synccheck initcheck) jobs=() failed=()
for tool in "${tools[@]}"; do
  (run_tests 3 compute-sanitizer --tool "$tool" --error-exitcode 1 "$BUILD/bin/gpu_tests" \
    --gtest_filter="$filter" | sed -u "s/^/$tool /") &
  jobs+=($!)
done
for index in "${!tools[@]}"; do wait "${jobs[index]}" || failed+=("${tools[index]}"); done
echo "of ${tools[*]}, these found a fault: ${failed[*]:-none}"
((${#failed[@]} == 0))
