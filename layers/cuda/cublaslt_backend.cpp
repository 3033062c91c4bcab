// Hands each MatmulPlan to cuBLASLt. Fast accumulation stays off, so FP8 sums move on to fp32 as they grow.
#include <memory>
#include <set>
#include <tuple>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "fp8opt/detail/tensor/cuda/stream.h"
#include "layers/cuda/cublaslt.h"
#include "layers/cuda/matmul_plan.h"
#include "layers/cuda/scale_kernels.h"

namespace fp8opt::detail {
namespace {

static_assert(static_cast<int>(ScaleMode::vec16_e4m3) == CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
static_assert(static_cast<int>(ScaleMode::vec32_e8m0) == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
#if CUBLAS_VERSION >= 120900
static_assert(static_cast<int>(ScaleMode::vec128) == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
static_assert(static_cast<int>(ScaleMode::block_128x128) == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
#endif
constexpr std::size_t kFirstBlockwiseVersion = 120900;

lt::Owned<cublasLtMatrixLayout_t> make_layout(const LtMatrix& matrix) {
  return lt::create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy,
                    lt::cuda_type(matrix.tensor.dtype), matrix.rows, matrix.cols, matrix.rows);
}

struct OperandAttributes {
  cublasLtMatmulDescAttributes_t transpose;
  cublasLtMatmulDescAttributes_t scale_mode;
  cublasLtMatmulDescAttributes_t scale_pointer;
};

constexpr OperandAttributes kOfA{CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                                 CUBLASLT_MATMUL_DESC_A_SCALE_POINTER};
constexpr OperandAttributes kOfB{CUBLASLT_MATMUL_DESC_TRANSB, CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                                 CUBLASLT_MATMUL_DESC_B_SCALE_POINTER};

class CublasLtBackend final : public ProductBackend {
 public:
  CublasLtBackend(std::shared_ptr<Device> device, const Context& context)
      : device_(std::move(device)), stream_(context), library_(device_, stream_) {
    preload_scale_kernels(stream_);
  }

  OperandRules rules(TensorFormat format, std::string_view what) const override {
    const OperandRules found = cublaslt_rules(format, stream_.compute_capability(), what);
    const bool blockwise = is_narrow(format.dtype) && block_of(format.scaling).cols == 128;
    if (blockwise && cublasLtGetVersion() < kFirstBlockwiseVersion) {
      fail<DeviceError>("{}: blockwise products need cuBLAS 12.9, but this is version {}", what,
                        cublasLtGetVersion());
    }
    return found;
  }

  void require_no_capture() const override { stream_.require_no_capture("running a layer"); }

  bool takes_result(const Product& product) const override { return cublaslt_takes_result(product); }

  bool multiply(const Product& product, Scratch& scratch) override {
    const Scratch::Scope scope(scratch);
    const DeviceGuard guard(stream_.device());
    const MatmulPlan plan = plan_matmul(product);

    const auto operation =
        lt::create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    describe_operand(operation.get(), kOfA, plan.a, scratch);
    describe_operand(operation.get(), kOfB, plan.b, scratch);
    if (!plan.bias.empty()) {
      lt::set(operation.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, std::uint32_t{CUBLASLT_EPILOGUE_BIAS});
      lt::set(operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, plan.bias.data);
    }

    const float host_scalars[] = {1, plan.beta};
    const float* scalars = host_scalars;
    if (plan.scales_in_alpha) {
      auto* device_scalars = static_cast<float*>(scratch.take(sizeof host_scalars));
      write_alpha_and_beta(stream_, plan.a.tensor.scale_inv, plan.b.tensor.scale_inv, plan.beta,
                           device_scalars);
      lt::set(operation.get(), CUBLASLT_MATMUL_DESC_POINTER_MODE, std::int32_t{CUBLASLT_POINTER_MODE_DEVICE});
      scalars = device_scalars;
    }
    const cublasStatus_t status = run(operation.get(), plan, &scalars[0], &scalars[1]);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
      warn_of_missing_kernel(product);
      return false;
    }
    if (status != CUBLAS_STATUS_SUCCESS) lt::check(status, "multiplying " + text_of(product));
    return true;
  }

 private:
  // From 12.9.1 on, cuBLAS wants even a single scale on 16 bytes.
  const void* aligned_scale(const float* scale, Scratch& scratch) {
    if (reinterpret_cast<std::uintptr_t>(scale) % 16 == 0) return scale;
    void* copy = scratch.take(sizeof(float));
    device_->copy(copy, scale, sizeof(float));
    return copy;
  }

  void describe_operand(cublasLtMatmulDesc_t operation, const OperandAttributes& attributes,
                        const LtMatrix& matrix, Scratch& scratch) {
    lt::set(operation, attributes.transpose, std::int32_t{matrix.transpose ? CUBLAS_OP_T : CUBLAS_OP_N});
    if (matrix.scales.mode == ScaleMode::scalar) {
      if (matrix.tensor.scale_inv != nullptr)
        lt::set(operation, attributes.scale_pointer, aligned_scale(matrix.tensor.scale_inv, scratch));
      return;
    }
    void* scales = scratch.take(matrix.scales.bytes());
    device_->zero(scales, matrix.scales.bytes());
    arrange_scales(stream_, matrix.scales, matrix.tensor.block_scales, scales);
    lt::set(operation, attributes.scale_mode, static_cast<std::int32_t>(matrix.scales.mode));
    lt::set(operation, attributes.scale_pointer, scales);
  }

  cublasStatus_t run(cublasLtMatmulDesc_t operation, const MatmulPlan& plan, const float* alpha,
                     const float* beta) {
    const auto a = make_layout(plan.a);
    const auto b = make_layout(plan.b);
    const auto d = make_layout(plan.d);
    cublasLtMatmulAlgo_t algorithm{};
    const lt::Call call{operation, a.get(), b.get(), d.get()};
    const cublasStatus_t status =
        library_.choose(call, {plan.a.alignment, plan.b.alignment, plan.d.alignment}, algorithm);
    if (status != CUBLAS_STATUS_SUCCESS) return status;
    void* result = plan.d.tensor.data;
    return library_.multiply(call, algorithm,
                             {alpha, plan.a.tensor.data, plan.b.tensor.data, beta, result, result},
                             stream_.get());
  }

  // Once for each set of formats, as the shapes of experts' products change with every step.
  void warn_of_missing_kernel(const Product& product) {
    const TensorRef& right = product.right.tensor;
    const std::tuple formats(product.left.tensor.dtype, right.dtype, right.scaling, product.result.dtype,
                             product.bias.empty());
    if (!warned_of_.insert(formats).second) return;
    log_warning(fmt::format("cuBLASLt has no kernel for {}, so such products take a slower path through fp32",
                            text_of(product)));
  }

  std::shared_ptr<Device> device_;
  CudaStream stream_;
  lt::Library library_;
  std::set<std::tuple<DType, DType, Scaling, DType, bool>> warned_of_;
};

}  // namespace

std::unique_ptr<ProductBackend> make_cublaslt_backend(const std::shared_ptr<Device>& device,
                                                      const Context& context) {
  return std::make_unique<CublasLtBackend>(device, context);
}

}  // namespace fp8opt::detail
