#include "tools/cli/bench/streaming.h"

#include "tensor/cpu/targets.h"
#include "tensor/cpu/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tools/cli/bench/streaming.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace fp8opt::cli::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<std::uint8_t>;
using Vector = hn::Vec<Tag>;
using Array = StreamingLimit::Array;

constexpr std::int64_t kLine = 64;
constexpr std::int64_t kStep = 128;  // elements of one array, before the next has its turn
constexpr std::int64_t kPrefetchDistance = 1024;

template <class Visit>
HWY_INLINE void for_each_vector(Array array, std::int64_t begin, std::int64_t count, const Visit& visit) {
  const std::int64_t ahead = kPrefetchDistance * array.bits / 8;
  std::uint8_t* const end = array.data + (begin + count) * array.bits / 8;
  for (std::uint8_t* line = array.data + begin * array.bits / 8; line < end; line += kLine) {
    __builtin_prefetch(line + ahead);
    for (std::size_t offset = 0; offset < kLine; offset += hn::Lanes(Tag())) visit(line + offset);
  }
}

// Keeps the optimizer from dropping the accesses around it.
HWY_INLINE void opaque(const std::uint8_t* line) { asm volatile("" : : "r"(line) : "memory"); }

void move_bytes(const StreamingLimit::Task& task, bool update) {
  Vector seen = hn::Zero(Tag());
  const auto read = [&](std::uint8_t* at) HWY_ATTR { seen = hn::Or(seen, hn::LoadU(Tag(), at)); };
  const auto write = [&](std::uint8_t* at) HWY_ATTR { hn::StoreU(seen, Tag(), at); };
  const auto rewrite = [&](std::uint8_t* at) HWY_ATTR {
    const Vector value = hn::LoadU(Tag(), at);
    opaque(at);
    hn::StoreU(value, Tag(), at);
  };
  for (std::int64_t begin = 0; begin + kStep <= task.elements; begin += kStep) {
    for_each_vector(task.read, begin, kStep, read);
    if (!update) continue;
    for (int i = 0; i < task.rewritten_count; ++i) for_each_vector(task.rewritten[i], begin, kStep, rewrite);
    for_each_vector(task.written, begin, kStep, write);
  }
  std::uint8_t sink[sizeof(Vector)];
  hn::StoreU(seen, Tag(), sink);
  opaque(sink);
}

}  // namespace
}  // namespace fp8opt::cli::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::cli {

StreamingLimit::StreamingLimit(const std::vector<detail::ParameterPlan>& plans, std::size_t slot_count,
                               const Context& context)
    : processor_(context) {
  for (const detail::ParameterPlan& plan : plans) {
    const detail::Tasks ranges(plan.owned, detail::kStateBlock);
    for (std::int64_t index = 0; index < ranges.count(); ++index) {
      const detail::Range range = ranges[index];
      const auto codes = [&](const detail::TensorRef& tensor) {
        return Array{tensor.codes_at(range.begin), detail::format_of(tensor.dtype).bits};
      };
      Task task{range.size(), codes(plan.grad), plan.weight_is_master() ? Array{} : codes(plan.weight)};
      task.rewritten[task.rewritten_count++] = codes(plan.master);
      if (const int bytes = detail::traits_of(plan.master.storage()).remainder_bytes; bytes != 0) {
        task.rewritten[task.rewritten_count++] = {plan.master.remainder_at(range.begin), 8 * bytes};
      }
      for (std::size_t slot = 0; slot < slot_count; ++slot) {
        if (plan.slots[slot].kept == detail::Storage::root_11) continue;  // its words are the directions'
        task.rewritten[task.rewritten_count++] = codes(plan.slots[slot]);
      }
      int bits = 2 * task.read.bits + task.written.bits;
      for (int i = 0; i < task.rewritten_count; ++i) bits += 2 * task.rewritten[i].bits;
      bytes_ += task.elements * bits / 8;
      tasks_.push_back(task);
    }
  }
}

void StreamingLimit::run() const {
  const auto kernel = FP8OPT_FOR_INSTRUCTION_SET(processor_.instruction_set(), move_bytes);
  for (const bool update : {false, true}) {
    processor_.for_each(std::ssize(tasks_),
                        [&](std::int64_t index, int /*thread*/) { kernel(tasks_[index], update); });
  }
}

}  // namespace fp8opt::cli
#endif
