#pragma once

#include <cstdint>

namespace fp8opt::detail {

// As many as the widest vector has.
inline constexpr int kMostLanes = 16;

// A number for each of the blocks that a kernel takes together, so that one vector can work on all of them.
struct alignas(64) BlockNumbers {
  std::uint32_t of[kMostLanes];
};

}  // namespace fp8opt::detail
