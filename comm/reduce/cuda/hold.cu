// Adds a gradient into a held sum, with a kernel for each format of the sum.
#include "comm/reduce/cuda/hold.h"

#include "fp8opt/detail/tensor/cuda/store.h"

namespace fp8opt::detail::gpu {
namespace {

constexpr int kHoldThreads = 128;
constexpr int kResidentHoldBlocks = 8;
constexpr int kResidentGeneralBlocks = 4;
constexpr std::int64_t kWorthASecondLaunch = 1 << 20;  // elements

// load_gradient(run, values) is called once the sum's loads are under way.
template <class Sum, class LoadGradient>
FP8OPT_DEVICE void hold_range(const HoldJob& job, bool checked, const LoadGradient& load_gradient) {
  using Set = FormsOf<Sum::kStorage>;
  const Array sum = array_of(job.sum, Set::kSet);
  const std::uint32_t before = job.count->gradients;
  const Rounding rounding{1, true, job.noise(before)};
  for_each_run_of_grid<kHoldThreads>(job.range, [&](Run run) {
    run.checked = checked;
    Codes<kRunLength> old{};
    if (before != 0) old = fetch<Set>(sum, run);
    RunValues values;
    load_gradient(run, values);
    if (before != 0) {
      RunValues term;
      decode_as<Sum>(old, term);
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) values[i] += term[i];
      clear_tail(values, run);
    }
    const std::int64_t in_block = run.begin % kStateBlock;
    store<Set>(sum, run, rounding.from(job.placement.whole_index(run.begin - in_block) + in_block), values);
  });
}

// The block that finishes last counts the gradient, since by then all have read the count.
FP8OPT_DEVICE void finish_block(const HoldJob& job) {
  __syncthreads();  // this block has finished
  if (threadIdx.x == 0 && atomicAdd(&job.count->finished_blocks, 1U) == gridDim.x - 1) {
    job.count->finished_blocks = 0;
    job.finish();
  }
}

template <class Sum>
__global__ void __launch_bounds__(kHoldThreads, kResidentGeneralBlocks)
    hold_any_kernel(const __grid_constant__ HoldJob job) {
  hold_range<Sum>(job, false,
                  [&](Run run, RunValues& values) { load<ViewForms>(job.gradient, run, values); });
  finish_block(job);
}

// For whole warps of aligned codes without any scale.
template <class Sum, class Gradient>
__global__ void __launch_bounds__(kHoldThreads, kResidentHoldBlocks)
    hold_kernel(const __grid_constant__ HoldJob job) {
  using Set = FormsOf<Gradient::kStorage>;
  const Array gradient{job.gradient.codes_at(0), nullptr, Set::kSet};
  hold_range<Sum>(
      job, true, [&](Run run, RunValues& values) { decode_as<Gradient>(fetch<Set>(gradient, run), values); });
  finish_block(job);
}

using HoldKernel = void (*)(HoldJob);

// Storage::none stands for any gradient.
template <StorageSet Sums = kHeldStorages, StorageSet Gradients = kWideStorages>
HoldKernel kernel_for(Storage sum, Storage gradient) {
  if constexpr (Sums == 0) {
    return nullptr;
  } else if constexpr (Gradients == 0) {
    return hold_any_kernel<Form<first_in(Sums)>>;
  } else {
    if (sum != first_in(Sums)) return kernel_for<Sums & ~set_of(first_in(Sums))>(sum, gradient);
    if (gradient == first_in(Gradients)) return hold_kernel<Form<first_in(Sums)>, Form<first_in(Gradients)>>;
    return kernel_for<Sums, Gradients & ~set_of(first_in(Gradients))>(sum, gradient);
  }
}

}  // namespace

void preload_hold_kernels(const CudaStream& stream) {
  for (int sum = 0; sum < static_cast<int>(Storage::none); ++sum) {
    if ((set_of(sum) & kHeldStorages) == 0) continue;
    for (const Storage gradient :
         {Storage::f32, plain_storage(DType::bf16), plain_storage(DType::f16), Storage::none}) {
      stream.preload(kernel_for(static_cast<Storage>(sum), gradient));
    }
  }
}

void launch_hold(const CudaStream& stream, const HoldJob& job) {
  const auto launch = [&](Range range, Storage gradient) {
    HoldJob piece = job;
    piece.range = range;
    const unsigned blocks =
        stream.grid_for(ceil_div(range.size(), kHoldThreads * kRunLength), kResidentHoldBlocks);
    stream.launch("holding a gradient", kernel_for(job.sum.storage(), gradient), blocks, kHoldThreads, piece);
  };
  const TensorRef& gradient = job.gradient;
  const Range tail{job.range.end - job.range.size() % kWarpElements, job.range.end};
  const bool is_usual =
      gradient.scale_inv == nullptr && !has_blocks(gradient.scaling) &&
      reinterpret_cast<std::uintptr_t>(gradient.codes_at(job.range.begin)) % kVectorBytes == 0;
  if (!is_usual || (!tail.empty() && job.range.size() < kWorthASecondLaunch))
    return launch(job.range, Storage::none);
  launch({job.range.begin, tail.begin}, gradient.storage());
  if (!tail.empty()) launch(tail, Storage::none);
}

}  // namespace fp8opt::detail::gpu
