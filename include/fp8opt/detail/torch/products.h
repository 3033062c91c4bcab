// ATen's matrix products, lent to Muon.
#pragma once

#include <ATen/Context.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/types.h>
#include <torch/version.h>

#include <cstdint>
#include <mutex>
#include <optional>

#include "fp8opt/products.h"

namespace fp8opt::detail {

// oneDNN rounds fp32 operands if the program has allowed that, and no setting of a thread overrules it. So
// in such a program it is switched off for the length of a product.
class NoRoundingOnCpu {
 public:
  NoRoundingOnCpu() {
    if (!may_round()) return;
    static std::mutex mutex;
    lock_ = std::unique_lock<std::mutex>(mutex);
    was_enabled_ = at::globalContext().userEnabledMkldnn();
    at::globalContext().setUserEnabledMkldnn(false);
  }
  NoRoundingOnCpu(const NoRoundingOnCpu&) = delete;
  NoRoundingOnCpu& operator=(const NoRoundingOnCpu&) = delete;
  ~NoRoundingOnCpu() {
    if (was_enabled_) at::globalContext().setUserEnabledMkldnn(true);
  }

 private:
  static bool may_round() {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
    const auto precision =
        at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
    return precision == at::Float32Precision::TF32 || precision == at::Float32Precision::BF16;
#else
    return at::globalContext().float32MatmulPrecision() != at::Float32MatmulPrecision::HIGHEST;
#endif
  }

  std::unique_lock<std::mutex> lock_;
  bool was_enabled_ = false;
};

class TorchProducts final : public MatrixProducts {
 public:
  explicit TorchProducts(c10::Stream stream) : stream_(stream) {}

  bool prefers_bf16() const override {
    if (stream_.device().is_cuda()) return true;  // as does every GPU that the library runs on
#ifdef __x86_64__
    return at::hasMKLDNN() && at::globalContext().userEnabledMkldnn() && __builtin_cpu_supports("avx512bf16");
#else
    return false;
#endif
  }

  // The library's stream is the one that this was made with.
  void multiply(const Product& product, void* /*stream*/) override {
    const c10::StreamGuard on_stream(stream_);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::NoTF32Guard no_tf32;
    std::optional<NoRoundingOnCpu> no_rounding;
    if (product.dtype == DType::f32 && stream_.device().is_cpu()) no_rounding.emplace();

    const at::Tensor left = view(product, product.left, product.rows, product.depth);
    const at::Tensor right = view(product, product.right, product.depth, product.cols);
    at::Tensor result = view(product, product.result, product.rows, product.cols);
    // With a beta of 0, ATen does not read the addend.
    const at::Tensor addend =
        product.beta == 0 ? result : view(product, product.addend, product.rows, product.cols);
    if (product.count == 1) {
      at::addmm_out(result, addend, left, right, product.beta, product.alpha);
    } else {
      at::baddbmm_out(result, addend, left, right, product.beta, product.alpha);
    }
  }

 private:
  // It needs no gradient, so grad mode does not matter. A single matrix has two dimensions.
  at::Tensor view(const Product& product, const Matrices& matrices, std::int64_t rows,
                  std::int64_t cols) const {
    const std::int64_t sizes[] = {product.count, rows, cols};
    const std::int64_t strides[] = {matrices.matrix_stride, matrices.transposed ? 1 : matrices.row_stride,
                                    matrices.transposed ? matrices.row_stride : 1};
    const std::size_t first = product.count == 1 ? 1 : 0;
    const at::ScalarType type = product.dtype == DType::bf16 ? at::kBFloat16 : at::kFloat;
    return at::for_blob(matrices.data, c10::IntArrayRef(sizes).slice(first))
        .strides(c10::IntArrayRef(strides).slice(first))
        .options(at::TensorOptions(type).device(stream_.device()))
        .target_device(stream_.device())
        .make_tensor();
  }

  c10::Stream stream_;
};

}  // namespace fp8opt::detail
