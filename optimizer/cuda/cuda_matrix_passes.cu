// In each kernel but the last, a row of the grid has one matrix.
#include "optimizer/cuda/cuda_matrix_passes.h"

#include "fp8opt/detail/tensor/cuda/store.h"
#include "optimizer/cuda/squares.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

constexpr int kMatrixThreads = 256;
constexpr int kResidentMatrixBlocks = 4;

__global__ void __launch_bounds__(kNormThreads, kResidentNormBlocks)
    matrix_squares_kernel(const __grid_constant__ Normalization task, ExactSum* squares) {
  __shared__ TeamSums sums;
  const TensorRef matrix{.data = const_cast<float*>(task.source) + blockIdx.y * task.elements};
  const std::int64_t share = round_up(ceil_div(task.elements, gridDim.x), kNormBlock);
  const std::int64_t end = share * (blockIdx.x + 1);
  clear_sums(sums);
  add_squares(matrix, {end - share, end < task.elements ? end : task.elements}, true, sums);
  hand_in(sums, squares + blockIdx.y);
}

// It leaves the sums clear.
__global__ void matrix_scale_kernel(const __grid_constant__ Normalization task, ExactSum* squares,
                                    float* scales) {
  scales[blockIdx.y] = task.scale(squares[blockIdx.y]);
  for (std::uint64_t& word : squares[blockIdx.y].words) word = 0;
}

__global__ void __launch_bounds__(kMatrixThreads, kResidentMatrixBlocks)
    normalize_kernel(const __grid_constant__ Normalization task, const float* scales) {
  using Products = FormsOf<DType::f32, DType::bf16>;
  const std::int64_t first = blockIdx.y * task.elements;
  const TensorRef source{.data = const_cast<float*>(task.source) + first};
  const Array destination{static_cast<std::uint8_t*>(task.destination) + code_bytes(task.dtype, first),
                          nullptr, set_of(task.dtype)};
  const float scale = scales[blockIdx.y];
  for_each_run_of_grid<kMatrixThreads>({0, task.elements}, [&](Run run) {
    RunValues values;
    load<FormsOf<DType::f32>>(source, run, values);
    store<Products>(destination, run, {scale}, values);
  });
}

// A block of threads for each tile, which it reads and writes along rows.
template <class Code>
__global__ void __launch_bounds__(kMatrixThreads) mirror_kernel(const __grid_constant__ Mirroring task) {
  constexpr int kTile = Mirroring::kTile;
  __shared__ std::uint32_t tile[kTile][kTile + 1];
  Code* const matrix = static_cast<Code*>(task.matrices) + blockIdx.y * task.side * task.side;
  const std::int64_t top = blockIdx.x / task.tiles() * kTile;
  const std::int64_t left = blockIdx.x % task.tiles() * kTile;
  if (top == left && task.diagonal != 0 && threadIdx.x < kTile && top + threadIdx.x < task.side) {
    Code& code = matrix[(top + threadIdx.x) * (task.side + 1)];
    code = task.on_diagonal(code);
  }
  if (!task.is_missing(top, left)) return;
  const unsigned col = threadIdx.x % kTile;
  for (unsigned row = threadIdx.x / kTile; row < kTile; row += kMatrixThreads / kTile) {
    if (left + row < task.side) tile[row][col] = matrix[(left + row) * task.side + top + col];
  }
  __syncthreads();  // the tile is complete
  for (unsigned row = threadIdx.x / kTile; row < kTile; row += kMatrixThreads / kTile) {
    if (left + col < task.side)
      matrix[(top + row) * task.side + left + col] = static_cast<Code>(tile[col][row]);
  }
}

__global__ void __launch_bounds__(kMatrixThreads, kResidentMatrixBlocks)
    move_kernel(const __grid_constant__ Move task, Toward toward) {
  const std::int64_t stride = std::int64_t{gridDim.x} * kMatrixThreads;
  for (std::int64_t i = std::int64_t{blockIdx.x} * kMatrixThreads + threadIdx.x; i < task.range.size();
       i += stride) {
    float* const placed = task.whole + task.placement.whole_index(task.range.begin + i);
    if (toward == Toward::whole) {
      *placed = task.piece[i];
    } else {
      task.piece[i] = *placed;
    }
  }
}

class CudaMatrixPasses final : public MatrixPasses {
 public:
  CudaMatrixPasses(const CudaStream& stream, const std::shared_ptr<Device>& device)
      : stream_(stream),
        squares_(device, kMostInBatch, "the norms of Muon's matrices"),
        scales_(device, kMostInBatch, "the norms of Muon's matrices") {
    stream.preload(matrix_squares_kernel);
    stream.preload(matrix_scale_kernel);
    stream.preload(normalize_kernel);
    stream.preload(mirror_kernel<std::uint16_t>);
    stream.preload(mirror_kernel<std::uint32_t>);
    stream.preload(move_kernel);
  }

  void normalize(const Normalization& task) override {
    const auto count = static_cast<unsigned>(task.count);
    const unsigned all =
        stream_.grid_for(count * ceil_div(task.elements, kRoundElements), kResidentMatrixBlocks);
    const dim3 grid(static_cast<unsigned>(ceil_div(all, count)), count);
    stream_.launch("measuring matrices", matrix_squares_kernel, grid, kNormThreads, task, squares_.data());
    stream_.launch("choosing the scales of matrices", matrix_scale_kernel, {1, count}, 1, task,
                   squares_.data(), scales_.data());
    stream_.launch("normalizing matrices", normalize_kernel, grid, kMatrixThreads, task, scales_.data());
  }

  void mirror(const Mirroring& task) override {
    const dim3 grid(static_cast<unsigned>(task.tiles() * task.tiles()), static_cast<unsigned>(task.count));
    const auto kernel =
        task.dtype == DType::f32 ? mirror_kernel<std::uint32_t> : mirror_kernel<std::uint16_t>;
    stream_.launch("mirroring matrices", kernel, grid, kMatrixThreads, task);
  }

  void move(const Move& task, Toward toward) override {
    const unsigned grid =
        stream_.grid_for(ceil_div(task.range.size(), kMatrixThreads), kResidentMatrixBlocks);
    stream_.launch("moving a piece of a matrix", move_kernel, grid, kMatrixThreads, task, toward);
  }

 private:
  CudaStream stream_;
  Buffer<ExactSum> squares_;
  Buffer<float> scales_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<MatrixPasses> make_cuda_matrix_passes(const CudaStream& stream,
                                                      const std::shared_ptr<Device>& device) {
  return std::make_unique<gpu::CudaMatrixPasses>(stream, device);
}

}  // namespace fp8opt::detail
