// The threads and the instruction set that a context asks for.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>

#include "base/enum_names.h"
#include "base/float_mode.h"
#include "fp8opt/context.h"
#include "tensor/cpu/thread_team.h"

namespace fp8opt::detail {

inline constexpr EnumNames<InstructionSet, 5> kInstructionSetNames{
    {"best", "portable", "avx2", "avx512", "neon"}};

bool is_available(InstructionSet instruction_set);
std::string_view name_of(InstructionSet instruction_set);

class Processor {
 public:
  // Throws ArgumentError for a thread count out of range, and DeviceError for a missing instruction set.
  explicit Processor(const Context& context);

  int threads() const { return team_.size(); }
  InstructionSet instruction_set() const { return instruction_set_; }  // never `best`

  // Calls body(task, thread) for each task below `count`, in IEEE mode. The body must not throw.
  template <class Body>
  void for_each(std::int64_t count, const Body& body) const {
    // Neighbouring tasks go to one thread, whose prefetching then runs across them; the last ones even out.
    const std::int64_t batch = std::max<std::int64_t>(count / (std::int64_t{threads()} * 64), 1);
    std::atomic<int> next_thread = 0;
    std::atomic<std::int64_t> next_task = 0;
    const auto work = [&] {
      const int thread = next_thread++;
      if (thread >= threads()) return;
      const IeeeMode ieee;
      for (std::int64_t first = 0; (first = next_task.fetch_add(batch)) < count;) {
        for (std::int64_t task = first; task < std::min(first + batch, count); ++task) body(task, thread);
      }
    };
    if (count <= 1 || threads() == 1) return work();
    team_.run(std::cref(work));
  }

 private:
  ThreadTeam team_;
  InstructionSet instruction_set_;
};

}  // namespace fp8opt::detail
