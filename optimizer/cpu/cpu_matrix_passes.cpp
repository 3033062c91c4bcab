#include "optimizer/cpu/cpu_matrix_passes.h"

#include <cstring>
#include <vector>

#include "optimizer/cpu/norm.h"
#include "tensor/cpu/tasks.h"

namespace fp8opt::detail {
namespace {

template <class Code>
void mirror_tile_row(const Mirroring& task, Code* matrix, std::int64_t top) {
  const std::int64_t side = task.side;
  const std::int64_t bottom = std::min(top + Mirroring::kTile, side);
  for (std::int64_t left = (top / task.strip + 1) * task.strip; left < side; left += Mirroring::kTile) {
    const std::int64_t right = std::min(left + Mirroring::kTile, side);
    for (std::int64_t row = top; row < bottom; ++row) {
      for (std::int64_t col = left; col < right; ++col) matrix[row * side + col] = matrix[col * side + row];
    }
  }
  if (task.diagonal == 0) return;
  for (std::int64_t row = top; row < bottom; ++row)
    matrix[row * side + row] = task.on_diagonal(matrix[row * side + row]);
}

class CpuMatrixPasses final : public MatrixPasses {
 public:
  explicit CpuMatrixPasses(const Processor& processor)
      : processor_(processor),
        caster_(processor.instruction_set()),
        add_squares_(add_squares_for(processor.instruction_set())),
        squares_(kMostInBatch) {}

  void normalize(const Normalization& task) override {
    const Tasks ranges({0, task.elements}, kStateBlock);
    const auto for_each_range = [&](const auto& body) {
      processor_.for_each(task.count * ranges.count(), [&](std::int64_t index, int /*thread*/) {
        const std::int64_t matrix = index / ranges.count();
        const TensorRef source{.data = const_cast<float*>(task.source) + matrix * task.elements,
                               .rows = 1,
                               .cols = task.elements};
        body(matrix, source, ranges[index % ranges.count()]);
      });
    };
    std::fill_n(squares_.begin(), task.count, ExactSum{});
    for_each_range([&](std::int64_t matrix, const TensorRef& source, Range range) {
      ExactSum squares;
      add_squares_(caster_, source, range, squares);
      add_atomically(squares_[matrix], squares);
    });
    for_each_range([&](std::int64_t matrix, const TensorRef& source, Range range) {
      TensorRef destination = source;
      destination.dtype = task.dtype;
      destination.data =
          static_cast<char*>(task.destination) + code_bytes(task.dtype, matrix * task.elements);
      const float scale = task.scale(squares_[matrix]);
      caster_.cast(source, destination, range, {.scale = &scale});
    });
  }

  void mirror(const Mirroring& task) override {
    if (task.dtype == DType::f32) return mirror_as<std::uint32_t>(task);
    mirror_as<std::uint16_t>(task);
  }

  void move(const Move& task, Toward toward) override {
    const Tasks ranges(task.range, kStateBlock);
    const std::int64_t width = task.placement.width;
    processor_.for_each(ranges.count(), [&](std::int64_t index, int /*thread*/) {
      for (Range left = ranges[index]; !left.empty();) {
        const std::int64_t count =
            width == 0 ? left.size() : std::min(left.size(), width - left.begin % width);
        float* from = task.piece + (left.begin - task.range.begin);
        float* to = task.whole + task.placement.whole_index(left.begin);
        if (toward == Toward::piece) std::swap(from, to);
        std::memcpy(to, from, count * sizeof(float));
        left.begin += count;
      }
    });
  }

 private:
  template <class Code>
  void mirror_as(const Mirroring& task) const {
    processor_.for_each(task.count * task.tiles(), [&](std::int64_t index, int /*thread*/) {
      Code* const matrix = static_cast<Code*>(task.matrices) + index / task.tiles() * task.side * task.side;
      mirror_tile_row(task, matrix, index % task.tiles() * Mirroring::kTile);
    });
  }

  Processor processor_;
  Caster caster_;
  AddSquares add_squares_;
  std::vector<ExactSum> squares_;
};

}  // namespace

std::unique_ptr<MatrixPasses> make_cpu_matrix_passes(const Processor& processor) {
  return std::make_unique<CpuMatrixPasses>(processor);
}

}  // namespace fp8opt::detail
