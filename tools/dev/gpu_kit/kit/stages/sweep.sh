#!/usr/bin/env bash
# Builds the VARIANTS side by side, and checks and times each beside the kernels as they are.
# Needs: VARIANTS.
# Limit: 400 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

read -ra variants <<<"${VARIANTS:-}"
((${#variants[@]} > 0)) || leave_out "set VARIANTS, such as 'CHUNK=4096 ELEMENTS=8,RESIDENT=6'"
mapfile -t programs < <(seq --format=variant_%g ${#variants[@]})

# A variant that does not compile should not cost the others their run, nor leave an older program to run.
(cd "$BUILD/bin" && rm -f "${programs[@]}")
cmake --build "$BUILD" --target "${programs[@]}" -- -k 0

variants=(unchanged "${variants[@]}") programs=(gpu_bench "${programs[@]}")
results=$(mktemp -d) failed=()
for index in "${!variants[@]}"; do
  echo "-- $index: ${variants[index]}"
  bench "${programs[index]}" 'state/*' | tee "$results/$index" || failed+=("${variants[index]}")
done

echo "-- Milliseconds for a step, with a column for each variant"
(cd "$results" && awk '$1 ~ /\// {
    if (!($1 in seen)) names[seen[$1] = ++count] = $1
    cell[$1, FILENAME] = $6 == "same" ? $3 : "WRONG"
  }
  END {
    for (row = 0; row <= count; ++row) {
      printf "%-25s", names[row]
      for (column = 1; column < ARGC; ++column) printf " %7s", row ? cell[names[row], ARGV[column]] : ARGV[column]
      print ""
    }
  }' "${!variants[@]}")
rm -r "$results"
echo "of ${#variants[@]} variants, these failed: ${failed[*]:-none}"
((${#failed[@]} == 0))
