// Whether the pieces of a tensor cover each of its elements exactly once.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "comm/layout/declaration.h"

namespace fp8opt::detail {

struct CoverFlaw {
  std::vector<std::int64_t> element;  // the first that is not covered once
  std::vector<int> covered_by;        // indices of pieces; none for a gap
};

// The pieces are distinct and have one whole shape. The time is that of sorting them.
std::optional<CoverFlaw> find_cover_flaw(const std::vector<const Declaration*>& pieces);

// Equal for two pieces of one tensor if, and only if, they hold the same elements.
std::vector<std::int64_t> elements_key(const Declaration& piece);

}  // namespace fp8opt::detail
