// The kernels of reductions and gathers. A grid's rows are the parts of a bucket.
#include "comm/reduce/job_runner.h"

#include "comm/reduce/cuda/hold.h"
#include "fp8opt/detail/tensor/cuda/store.h"
#include "fp8opt/detail/tensor/cuda/stream.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 6;
// More would leave these two too few registers.
constexpr int kResidentPuttingBlocks = 4;
constexpr int kResidentAveragingBlocks = 3;
constexpr int kMaxRows = 65535;

using WireForms =
    FormSet<kCommonStorages | set_of(Storage::scaled_f16, Storage::scaled_e4m3, Storage::scaled_e5m2)>;

FP8OPT_DEVICE std::int64_t thread_in_row() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }
FP8OPT_DEVICE std::int64_t threads_in_row() { return std::int64_t{gridDim.x} * kThreads; }

FP8OPT_DEVICE void add_to(RunValues& sums, const TensorRef& message, Run run) {
  RunValues term;
  load<CommonForms>(message, run, term);
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) sums[i] += term[i];
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    pack_kernel(const __grid_constant__ PackJob job) {
  for (auto peer = static_cast<int>(blockIdx.y); peer < job.bucket.peers;
       peer += static_cast<int>(gridDim.y)) {
    const Range part = job.bucket.part_of(peer);
    const TensorRef message = wire_ref(job.wire, job.slots[peer], part);
    for_each_run_of_grid<kThreads>(part, [&](Run run) {
      const LineEntry& entry = job.entries[entry_at(job.entries, job.entry_count, run.begin)];
      const TensorRef& gradient = job.gradients[entry.parameter];
      RunValues values = {};
      if (run.count != 0 && !gradient.empty()) {
        load<ViewForms>(gradient, run_before<kRunLength>(run.begin - entry.start, gradient.size()), values);
      }
      if (scalar::magnitude_bits(amax_of(values)) >= scalar::kInfinityBits)
        job.notes.note_nonfinite(entry.tensor);
      store<WireForms>(message, run, {}, values);
    });
  }
}

__global__ void __launch_bounds__(kThreads, kResidentPuttingBlocks)
    put_kernel(const __grid_constant__ PutJob job) {
  if (thread_in_row() == 0 && !job.gradient.empty())
    raise_atomically(job.notes.status[job.tensor], kGradientPresent);
  for (auto peer = static_cast<int>(job.peers.begin + blockIdx.y); peer < job.peers.end;
       peer += static_cast<int>(gridDim.y)) {
    const TensorRef message = wire_ref(job.wire, job.slots[peer], job.bucket.part_of(peer));
    for_each_run_of_grid<kThreads>(job.part_of(peer), [&](Run run) {
      RunValues values = {};
      if (run.count != 0 && !job.gradient.empty()) {
        load<ViewForms>(job.gradient,
                        run_before<kRunLength>(run.begin - job.on_line.begin, job.gradient.size()), values);
      }
      if (job.adds) add_to(values, message, run);
      if (scalar::magnitude_bits(amax_of(values)) >= scalar::kInfinityBits)
        job.notes.note_nonfinite(job.tensor);
      store<WireForms>(message, run, {}, values);
    });
  }
}

__global__ void __launch_bounds__(kThreads, kResidentAveragingBlocks)
    average_kernel(const __grid_constant__ AverageJob job) {
  const Array mean = array_of(job.mean, WireForms::kSet);
  for_each_run_of_grid<kThreads>(job.bucket.part_of(job.bucket.self), [&](Run run) {
    RunValues sums;
    load<CommonForms>(job.term(0), run, sums);
    for (int peer = 1; peer < job.bucket.peers; ++peer) add_to(sums, job.term(peer), run);
#pragma unroll
    for (float& sum : sums) sum /= job.divisor;
    store<WireForms>(mean, run, {}, sums);
  });
}

// Up to kCopyAlignment bytes of a span, as one vector where they are consecutive and aligned.
FP8OPT_DEVICE void copy_unit(const CopySpan& span, std::int64_t offset, std::uint8_t* staged, bool outgoing) {
  const std::int64_t left = span.bytes - offset;
  std::uint8_t* first = span.at(offset);
  if (left >= kCopyAlignment && is_aligned(first) &&
      span.at(offset + kCopyAlignment - 1) == first + kCopyAlignment - 1) {
    *reinterpret_cast<uint4*>(outgoing ? staged : first) =
        *reinterpret_cast<uint4*>(outgoing ? first : staged);
    return;
  }
  for (int i = 0; i < kCopyAlignment && i < left; ++i) {
    std::uint8_t* byte = span.at(offset + i);
    *(outgoing ? staged + i : byte) = *(outgoing ? byte : staged + i);
  }
}

__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyJob job) {
  static_assert(kCopyAlignment == sizeof(uint4));
  for (std::int64_t row = blockIdx.y; row < job.part_count(); row += gridDim.y) {
    const int peer = job.peer_of(row);
    const Range part = job.bucket.part_of(peer);
    for (std::int64_t position = part.begin + thread_in_row() * kCopyAlignment; position < part.end;
         position += threads_in_row() * kCopyAlignment) {
      const CopySpan& span = job.spans[entry_at(job.spans, job.span_count, position)];
      copy_unit(span, position - span.start, job.slots[peer] + (position - part.begin), job.outgoing);
    }
  }
}

template <class Job>
__global__ void __launch_bounds__(kThreads)
    small_kernel(const __grid_constant__ Job job, std::int64_t count) {
  for (std::int64_t index = thread_in_row(); index < count; index += threads_in_row()) job(index);
}

template <class... Jobs>
void preload_small_kernels(const CudaStream& stream, std::type_identity<std::variant<Jobs...>> /*jobs*/) {
  (stream.preload(small_kernel<Jobs>), ...);
}

class CudaJobRunner final : public JobRunner {
 public:
  explicit CudaJobRunner(const Context& context) : stream_(context) {
    stream_.preload(pack_kernel);
    stream_.preload(put_kernel);
    preload_hold_kernels(stream_);
    stream_.preload(average_kernel);
    stream_.preload(copy_kernel);
    preload_small_kernels(stream_, std::type_identity<SmallJob>());
  }

  void run(const PackJob& job) override {
    const dim3 grid = grid_for(job.bucket.peers, job.bucket.length / kRunLength);
    stream_.launch("packing gradients", pack_kernel, grid, kThreads, job);
  }

  void run(const PutJob& job) override {
    const std::int64_t longest = std::min(job.bucket.length, job.on_line.size());
    const dim3 grid = grid_for(static_cast<int>(job.peers.size()), longest / kRunLength);
    stream_.launch("packing a gradient", put_kernel, grid, kThreads, job);
  }

  void run(const HoldJob& job) override { launch_hold(stream_, job); }

  void run(const AverageJob& job) override {
    stream_.launch("averaging gradients", average_kernel, grid_for(1, job.bucket.length / kRunLength),
                   kThreads, job);
  }

  void run(const CopyJob& job) override {
    const dim3 grid = grid_for(job.part_count(), job.bucket.length / kCopyAlignment);
    stream_.launch("gathering weights", copy_kernel, grid, kThreads, job);
  }

  void run(const SmallJob& job, std::int64_t count) override {
    std::visit([&](const auto& body) { run_small(body, count); }, job);
  }

 private:
  template <class Job>
  void run_small(const Job& job, std::int64_t count) {
    stream_.launch("keeping track of gradients", small_kernel<Job>, grid_for(1, count), kThreads, job, count);
  }

  // The rows share the blocks that fill the device.
  dim3 grid_for(int rows, std::int64_t threads_per_row) const {
    const unsigned blocks = stream_.grid_for(rows * ceil_div(threads_per_row, kThreads), kResidentBlocks);
    return {static_cast<unsigned>(ceil_div(blocks, rows)), static_cast<unsigned>(std::min(rows, kMaxRows))};
  }

  CudaStream stream_;
};

}  // namespace
}  // namespace gpu

std::shared_ptr<JobRunner> make_cuda_job_runner(const Context& context) {
  return std::make_shared<gpu::CudaJobRunner>(context);
}

}  // namespace fp8opt::detail
