// Products on the CPU: bands of the operands are decoded to fp32, which is exact or nearly so, for sgemm.
#include <cblas.h>

#include <algorithm>
#include <utility>

#include "layers/blas_threads.h"
#include "layers/product.h"

namespace fp8opt::detail {
namespace {

constexpr std::int64_t kBandElements = std::int64_t{1} << 21;

// Some stored rows of an operand, as floats.
struct Band {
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

class BandReader {
 public:
  BandReader(const Operand& operand, Device& device, Scratch& scratch)
      : operand_(operand), device_(device), height_(operand.tensor.rows) {
    const TensorRef& tensor = operand.tensor;
    if (tensor.dtype == DType::f32 && tensor.scale_inv == nullptr && tensor.block_scales == nullptr) return;
    // A multiple of kPanelRows rows never splits a block of scales.
    height_ = std::min(height_, round_up(ceil_div(kBandElements, tensor.cols), kPanelRows));
    decoded_ = static_cast<float*>(scratch.take(height_, tensor.cols, {}).data);
  }

  std::int64_t bands() const { return ceil_div(operand_.tensor.rows, height_); }

  Band read(std::int64_t index) {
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

  // The part of the depth that a band covers.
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

void multiply_patch(const Band& left, const Band& right, Range rows, Range cols, const Product& product) {
  const Range depth = overlap(left.depth(), right.depth());
  // Bands come in order, so the one at the start of the depth is the first to touch its part of the result.
  const float beta = product.accumulate || depth.begin > 0 ? 1 : 0;
  float* result = static_cast<float*>(product.result.data) + rows.begin * product.result.cols + cols.begin;
  cblas_sgemm(CblasRowMajor, left.transposed ? CblasTrans : CblasNoTrans,
              right.transposed ? CblasNoTrans : CblasTrans, rows.size(), cols.size(), depth.size(), 1,
              left.at(rows.begin, depth.begin), left.cols, right.at(cols.begin, depth.begin), right.cols,
              beta, result, product.result.cols);
}

class BlasBackend final : public ProductBackend {
 public:
  BlasBackend(std::shared_ptr<Device> device, const Context& context)
      : device_(std::move(device)), threads_(context) {}

  OperandRules rules(TensorFormat /*format*/, std::string_view /*what*/) const override { return {}; }

  bool takes_result(const Product& product) const override {
    return product.result.dtype == DType::f32 && product.bias.empty();
  }

  bool multiply(const Product& product, Scratch& scratch) override {
    const Scratch::Scope scope(scratch);
    BandReader left(product.left, *device_, scratch);
    BandReader right(product.right, *device_, scratch);
    for (std::int64_t j = 0; j < right.bands(); ++j) {
      for (std::int64_t i = 0; i < left.bands(); ++i) {
        if (overlap(left.depth(i), right.depth(j)).empty()) continue;
        const Band left_band = left.read(i);
        const Band right_band = right.read(j);
        threads_.for_each_patch(1, left_band.outer(), right_band.outer(),
                                [&](std::int64_t, Range rows, Range cols) {
                                  multiply_patch(left_band, right_band, rows, cols, product);
                                });
      }
    }
    return true;
  }

 private:
  std::shared_ptr<Device> device_;
  BlasThreads threads_;
};

}  // namespace

std::unique_ptr<ProductBackend> make_blas_backend(std::shared_ptr<Device> device, const Context& context) {
  return std::make_unique<BlasBackend>(std::move(device), context);
}

}  // namespace fp8opt::detail
