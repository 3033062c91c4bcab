// Shares a BLAS's work among threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "fp8opt/context.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "tensor/cpu/thread_team.h"

namespace fp8opt::detail {

class BlasThreads {
 public:
  explicit BlasThreads(const Context& context) : team_(context) {}

  // Calls multiply(matrix, rows, cols), which must not throw, for parts that cover `count` results once.
  template <class Multiply>
  void for_each_patch(std::int64_t count, Range rows, Range cols, const Multiply& multiply) const {
    // Two pools of threads would fight for the cores, so a BLAS that has its own gets whole results.
    const bool whole = blas_has_threads();
    const std::int64_t down = whole ? 1 : ceil_div(rows.size(), kPatch);
    const std::int64_t across = whole ? 1 : ceil_div(cols.size(), kPatch);
    const std::int64_t patches = count * down * across;
    std::atomic<std::int64_t> next = 0;
    const auto work = [&] {
      for (std::int64_t patch = next++; patch < patches; patch = next++) {
        multiply(patch / (down * across), whole ? rows : patch_of(rows, patch / across % down),
                 whole ? cols : patch_of(cols, patch % across));
      }
    };
    run(whole ? 1 : patches, std::cref(work));
  }

 private:
  // Threads share out patches of one size, so their number does not change the order of any sum.
  static constexpr std::int64_t kPatch = 256;

  static Range patch_of(Range whole, std::int64_t index) {
    return overlap(whole, {whole.begin + index * kPatch, whole.begin + (index + 1) * kPatch});
  }

  static bool blas_has_threads();
  void run(std::int64_t tasks, const std::function<void()>& work) const;

  ThreadTeam team_;
};

}  // namespace fp8opt::detail
