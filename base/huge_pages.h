#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace fp8opt::detail {

inline constexpr std::size_t kHugePage = std::size_t{2} << 20;

// For memory that is not yet touched. Filling huge pages faults, and streaming through them misses the TLB,
// far less often. It is only advice, so a refusal is no error.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr)
    madvise(memory, bytes - bytes % kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace fp8opt::detail
