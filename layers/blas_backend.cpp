// Products on the CPU: panels of the operands are decoded to fp32, which is exact or nearly so, for sgemm.
#include <cblas.h>
#include <omp.h>

#include <algorithm>
#include <utility>

#include "layers/product.h"
#include "tensor/cpu/live_threads.h"

// Null under another BLAS.
#pragma weak openblas_get_num_threads
extern "C" int openblas_get_num_threads();  // NOLINT(readability-redundant-declaration)

namespace fp8opt::detail {
namespace {

constexpr std::int64_t kPanelElements = std::int64_t{1} << 21;

// Threads share out tiles of one size, so their number does not change the order of any sum.
constexpr std::int64_t kTile = 256;

// Some stored rows of an operand, as floats.
struct Panel {
  const float* values;
  Range rows;
  std::int64_t cols;
  bool transposed;

  Range outer() const { return transposed ? Range{0, cols} : rows; }
  Range depth() const { return transposed ? rows : Range{0, cols}; }

  const float* at(std::int64_t outer_index, std::int64_t depth_index) const {
    if (transposed) std::swap(outer_index, depth_index);
    return values + (outer_index - rows.begin) * cols + depth_index;
  }
};

class PanelReader {
 public:
  PanelReader(const Operand& operand, Device& device, Scratch& scratch)
      : operand_(operand), device_(device), height_(operand.tensor.rows) {
    const TensorRef& tensor = operand.tensor;
    if (tensor.dtype == DType::f32 && tensor.scale_inv == nullptr && tensor.block_scales == nullptr) return;
    // A multiple of kPanelRows rows never splits a block of scales.
    height_ = std::min(height_, round_up(ceil_div(kPanelElements, tensor.cols), kPanelRows));
    decoded_ = static_cast<float*>(scratch.take(height_, tensor.cols, {}).data);
  }

  std::int64_t panels() const { return ceil_div(operand_.tensor.rows, height_); }

  Panel read(std::int64_t index) {
    const TensorRef& tensor = operand_.tensor;
    const Range rows{index * height_, std::min((index + 1) * height_, tensor.rows)};
    if (decoded_ == nullptr)
      return {static_cast<float*>(tensor.data), rows, tensor.cols, operand_.transposed};
    if (std::exchange(decoded_index_, index) != index) {
      const Range elements{rows.begin * tensor.cols, rows.end * tensor.cols};
      device_.cast(tensor, float_ref(decoded_, tensor, elements), elements, {});
    }
    return {decoded_, rows, tensor.cols, operand_.transposed};
  }

  // The part of the depth that a panel covers.
  Range depth(std::int64_t index) const {
    const Range all{0, operand_.depth()};
    return operand_.transposed ? overlap(all, {index * height_, (index + 1) * height_}) : all;
  }

 private:
  Operand operand_;
  Device& device_;
  std::int64_t height_;
  float* decoded_ = nullptr;
  std::int64_t decoded_index_ = -1;
};

void multiply_tile(const Panel& left, const Panel& right, Range rows, Range cols, const Product& product) {
  const Range depth = overlap(left.depth(), right.depth());
  // Panels come in order, so the one at the start of the depth is the first to touch its part of the result.
  const float beta = product.accumulate || depth.begin > 0 ? 1 : 0;
  float* result = static_cast<float*>(product.result.data) + rows.begin * product.result.cols + cols.begin;
  cblas_sgemm(CblasRowMajor, left.transposed ? CblasTrans : CblasNoTrans,
              right.transposed ? CblasNoTrans : CblasTrans, rows.size(), cols.size(), depth.size(), 1,
              left.at(rows.begin, depth.begin), left.cols, right.at(cols.begin, depth.begin), right.cols,
              beta, result, product.result.cols);
}

Range tile_of(Range whole, std::int64_t index) {
  return overlap(whole, {whole.begin + index * kTile, whole.begin + (index + 1) * kTile});
}

class BlasBackend final : public ProductBackend {
 public:
  BlasBackend(std::shared_ptr<Device> device, int threads)
      : device_(std::move(device)), threads_(threads > 0 ? threads : omp_get_max_threads()) {}

  OperandRules rules(TensorFormat /*format*/, std::string_view /*what*/) const override { return {}; }

  bool takes_result(const Product& product) const override {
    return product.result.dtype == DType::f32 && product.bias.empty();
  }

  bool multiply(const Product& product, Scratch& scratch) override {
    const Scratch::Scope scope(scratch);
    PanelReader left(product.left, *device_, scratch);
    PanelReader right(product.right, *device_, scratch);
    for (std::int64_t j = 0; j < right.panels(); ++j) {
      for (std::int64_t i = 0; i < left.panels(); ++i) {
        if (overlap(left.depth(i), right.depth(j)).empty()) continue;
        const Panel left_panel = left.read(i);
        const Panel right_panel = right.read(j);
        // A BLAS that has threads of its own may take them from OpenMP too.
        with_live_threads([&] { multiply_panels(left_panel, right_panel, product); });
      }
    }
    return true;
  }

 private:
  void multiply_panels(const Panel& left, const Panel& right, const Product& product) const {
    // Two pools of threads would fight for the cores, so a BLAS that has its own gets the whole panels.
    if (openblas_get_num_threads != nullptr && openblas_get_num_threads() > 1) {
      multiply_tile(left, right, left.outer(), right.outer(), product);
      return;
    }
    const std::int64_t across = ceil_div(right.outer().size(), kTile);
    const std::int64_t tiles = ceil_div(left.outer().size(), kTile) * across;
#pragma omp parallel for num_threads(threads_) schedule(dynamic) if (tiles > 1)
    for (std::int64_t tile = 0; tile < tiles; ++tile) {
      multiply_tile(left, right, tile_of(left.outer(), tile / across), tile_of(right.outer(), tile % across),
                    product);
    }
  }

  std::shared_ptr<Device> device_;
  int threads_;
};

}  // namespace

std::unique_ptr<ProductBackend> make_blas_backend(std::shared_ptr<Device> device, const Context& context) {
  return std::make_unique<BlasBackend>(std::move(device), context.threads);
}

}  // namespace fp8opt::detail
