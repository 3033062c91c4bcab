#include <algorithm>
#include <cstring>

#include "comm/reduce/job_runner.h"
#include "tensor/cpu/accumulate.h"
#include "tensor/cpu/caster.h"
#include "tensor/cpu/processor.h"
#include "tensor/cpu/tasks.h"

namespace fp8opt::detail {
namespace {

class CpuJobRunner final : public JobRunner {
 public:
  explicit CpuJobRunner(const Context& context)
      : processor_(context), caster_(processor_.instruction_set()) {}

  void run(const PackJob& job) override {
    for_each_task(job.bucket, job.bucket.peers, [&](int peer, Range within) {
      const Range part = job.bucket.part_of(peer);
      pack(job, wire_ref(job.wire, job.slots[peer], part), clip(part, within));
    });
  }

  void run(const PutJob& job) override {
    if (!job.gradient.empty()) raise_atomically(job.notes.status[job.tensor], kGradientPresent);
    for (auto peer = static_cast<int>(job.peers.begin); peer < job.peers.end; ++peer) {
      const TensorRef message = wire_ref(job.wire, job.slots[peer], job.bucket.part_of(peer));
      for_each_task(job.part_of(peer), [&](Range task) {
        pack({job.gradient, job.on_line.begin, job.tensor, job.adds}, message, task, job.notes);
      });
    }
  }

  void run(const HoldJob& job) override {
    const bool adds = job.count->gradients != 0;
    const TileRounding rounding{
        .stochastic = true, .noise = job.noise(job.count->gradients), .placement = job.placement};
    const Accumulate kernel = accumulate_for(processor_.instruction_set(), job.gradient, job.sum.storage());
    for_each_task(job.range, [&](Range task) {
      if (kernel != nullptr) {
        const std::int64_t tail = task.end - task.size() % kStateBlock;
        kernel(job.gradient, job.sum, {task.begin, tail}, adds, rounding);
        task.begin = tail;
      }
      alignas(64) float values[kTile];
      for_each_tile(task, [&](TileSpan span) {
        caster_.load(job.gradient, span, 1, values);
        if (adds) add_to(values, job.sum, span);
        caster_.tiles().store(job.sum, span, rounding, values);
      });
    });
    job.finish();
  }

  void run(const AverageJob& job) override {
    for_each_task(job.bucket, 1, [&](int /*part*/, Range within) {
      for_each_tile(clip(job.bucket.part_of(job.bucket.self), within),
                    [&](TileSpan span) { average(job, span); });
    });
  }

  void run(const CopyJob& job) override {
    for_each_task(job.bucket, job.part_count(), [&](int part, Range within) {
      const int peer = job.peer_of(part);
      copy(job, job.slots[peer] + within.begin, clip(job.bucket.part_of(peer), within));
    });
  }

  void run(const SmallJob& job, std::int64_t count) override {
    const IeeeMode ieee;
    const auto run_all = [&](const auto& body) {
      for (std::int64_t index = 0; index < count; ++index) body(index);
    };
    std::visit(run_all, job);
  }

 private:
  struct PackedGradient {
    const TensorRef& values;
    std::int64_t start;  // on the line
    std::uint32_t tensor;
    bool adds;
  };

  template <class Body>
  void for_each_task(Range range, const Body& body) const {
    const Tasks tasks(range, kWireBlock);
    processor_.for_each(tasks.count(), [&](std::int64_t task, int /*thread*/) { body(tasks[task]); });
  }

  // Calls body(part, range within the part) for pieces of that many parts of the bucket.
  template <class Body>
  void for_each_task(const Bucket& bucket, int parts, const Body& body) const {
    const Tasks tasks({0, bucket.length}, kWireBlock);
    processor_.for_each(parts * tasks.count(), [&](std::int64_t task, int /*thread*/) {
      body(static_cast<int>(task / tasks.count()), tasks[task % tasks.count()]);
    });
  }

  static Range clip(Range part, Range within) {
    return {part.begin + within.begin, std::min(part.begin + within.end, part.end)};
  }

  void add_to(float* sums, const TensorRef& tensor, TileSpan span) const {
    alignas(64) float term[kTile];
    caster_.load(tensor, span, 1, term);
#pragma omp simd
    for (int i = 0; i < span.count; ++i) sums[i] += term[i];
  }

  void pack(const PackedGradient& gradient, const TensorRef& message, Range range,
            GradientNotes notes) const {
    alignas(64) float values[kTile];
    for_each_tile(range, [&](TileSpan span) {
      const std::int64_t first = span.begin - gradient.start;
      const std::int64_t left = gradient.values.empty() ? 0 : gradient.values.size() - first;
      const TileSpan present{first, static_cast<int>(std::clamp<std::int64_t>(left, 0, span.count))};
      if (present.count != 0) caster_.load(gradient.values, present, 1, values);
      std::fill(values + present.count, values + span.padded(), 0.0F);
      if (gradient.adds) add_to(values, message, span);
      if (caster_.tiles().amax_bits(values, span.padded()) >= scalar::kInfinityBits)
        notes.note_nonfinite(gradient.tensor);
      caster_.tiles().store(message, span, {}, values);
    });
  }

  void pack(const PackJob& job, const TensorRef& message, Range range) const {
    for (std::int64_t index = entry_at(job.entries, job.entry_count, range.begin); !range.empty(); ++index) {
      const LineEntry& entry = job.entries[index];
      const std::int64_t end = index + 1 < job.entry_count ? job.entries[index + 1].start : range.end;
      pack({job.gradients[entry.parameter], entry.start, entry.tensor, false}, message,
           {range.begin, std::min(end, range.end)}, job.notes);
      range.begin = end;
    }
  }

  void average(const AverageJob& job, TileSpan span) const {
    alignas(64) float sums[kTile];
    caster_.load(job.term(0), span, 1, sums);
    for (int peer = 1; peer < job.bucket.peers; ++peer) add_to(sums, job.term(peer), span);
    const float divisor = job.divisor;
#pragma omp simd
    for (int i = 0; i < span.count; ++i) sums[i] /= divisor;
    caster_.tiles().store(job.mean, span, {}, sums);
  }

  static void copy(const CopyJob& job, std::uint8_t* staged, Range range) {
    FP8OPT_CHECK(range.begin % kCopyAlignment == 0);
    for (std::int64_t index = entry_at(job.spans, job.span_count, range.begin);
         index < job.span_count && job.spans[index].start < range.end; ++index) {
      const CopySpan& span = job.spans[index];
      const std::int64_t end = std::min(span.bytes, range.end - span.start);
      for (std::int64_t offset = std::max<std::int64_t>(range.begin - span.start, 0); offset < end;) {
        const std::int64_t bytes = std::min(end - offset, span.row_bytes - offset % span.row_bytes);
        std::uint8_t* in_slot = staged + (span.start + offset - range.begin);
        std::memcpy(job.outgoing ? in_slot : span.at(offset), job.outgoing ? span.at(offset) : in_slot,
                    bytes);
        offset += bytes;
      }
    }
  }

  Processor processor_;
  Caster caster_;
};

}  // namespace

std::shared_ptr<JobRunner> make_cpu_job_runner(const Context& context) {
  return std::make_shared<CpuJobRunner>(context);
}

}  // namespace fp8opt::detail
