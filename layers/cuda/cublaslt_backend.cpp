// Hands each MatmulPlan to cuBLASLt.
#include <cublasLt.h>

#include <memory>
#include <set>
#include <tuple>
#include <type_traits>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "fp8opt/detail/tensor/cuda/stream.h"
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

void check(cublasStatus_t status, std::string_view doing) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail<DeviceError>("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status));
  }
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class... Parameters, class... Arguments>
Owned<Handle> create(cublasStatus_t (*make)(Handle*, Parameters...), cublasStatus_t (*destroy)(Handle),
                     Arguments... arguments) {
  Handle handle = nullptr;
  check(make(&handle, arguments...), "creating a handle or a descriptor");
  return {handle, destroy};
}

template <class Value>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, Value value) {
  check(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value), "describing a product");
}

template <class Value>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
  check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
        "setting a preference");
}

cudaDataType_t cuda_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return CUDA_R_32F;
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::e4m3: return CUDA_R_8F_E4M3;
    case DType::e5m2: return CUDA_R_8F_E5M2;
    case DType::e2m1: return CUDA_R_4F_E2M1;
    default: fail<DeviceError>("cuBLASLt has no {} type", name_of(dtype));
  }
}

Owned<cublasLtMatrixLayout_t> make_layout(const LtMatrix& matrix) {
  return create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, cuda_type(matrix.tensor.dtype),
                matrix.rows, matrix.cols, matrix.rows);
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
      : device_(std::move(device)),
        stream_(context),
        workspace_(device_, FP8OPT_CUBLASLT_WORKSPACE_BYTES, "cuBLASLt's workspace") {
    const DeviceGuard guard(stream_.device());
    handle_ = create(cublasLtCreate, cublasLtDestroy);
    preload_scale_kernels(stream_);
  }

  ~CublasLtBackend() override {
    if (!stream_.in_own_process()) std::ignore = handle_.release();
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
        create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    describe_operand(operation.get(), kOfA, plan.a, scratch);
    describe_operand(operation.get(), kOfB, plan.b, scratch);
    if (!plan.bias.empty()) {
      set(operation.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, std::uint32_t{CUBLASLT_EPILOGUE_BIAS});
      set(operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, plan.bias.data);
    }

    const float host_scalars[] = {1, plan.beta};
    const float* scalars = host_scalars;
    if (plan.scales_in_alpha) {
      auto* device_scalars = static_cast<float*>(scratch.take(sizeof host_scalars));
      write_alpha_and_beta(stream_, plan.a.tensor.scale_inv, plan.b.tensor.scale_inv, plan.beta,
                           device_scalars);
      set(operation.get(), CUBLASLT_MATMUL_DESC_POINTER_MODE, std::int32_t{CUBLASLT_POINTER_MODE_DEVICE});
      scalars = device_scalars;
    }
    const cublasStatus_t status = run(operation.get(), plan, &scalars[0], &scalars[1]);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
      warn_of_missing_kernel(product);
      return false;
    }
    if (status != CUBLAS_STATUS_SUCCESS) check(status, "multiplying " + text_of(product));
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
    set(operation, attributes.transpose, std::int32_t{matrix.transpose ? CUBLAS_OP_T : CUBLAS_OP_N});
    if (matrix.scales.mode == ScaleMode::scalar) {
      if (matrix.tensor.scale_inv != nullptr)
        set(operation, attributes.scale_pointer, aligned_scale(matrix.tensor.scale_inv, scratch));
      return;
    }
    void* scales = scratch.take(matrix.scales.bytes());
    device_->zero(scales, matrix.scales.bytes());
    arrange_scales(stream_, matrix.scales, matrix.tensor.block_scales, scales);
    set(operation, attributes.scale_mode, static_cast<std::int32_t>(matrix.scales.mode));
    set(operation, attributes.scale_pointer, scales);
  }

  Owned<cublasLtMatmulPreference_t> make_preference(const MatmulPlan& plan) const {
    auto preference = create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
    set(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_.size()});
    // Otherwise a split product may keep its partial sums in the result's type.
    set(preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    // Otherwise it assumes 256 bytes.
    set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, plan.a.alignment);
    set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, plan.b.alignment);
    set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, plan.d.alignment);
    set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, plan.d.alignment);
    return preference;
  }

  cublasStatus_t run(cublasLtMatmulDesc_t operation, const MatmulPlan& plan, const float* alpha,
                     const float* beta) {
    const auto a = make_layout(plan.a);
    const auto b = make_layout(plan.b);
    const auto d = make_layout(plan.d);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation, a.get(), b.get(), d.get(), d.get(),
                                       make_preference(plan).get(), 1, &best, &found);
    if (status != CUBLAS_STATUS_SUCCESS) return status;
    if (found == 0) return CUBLAS_STATUS_NOT_SUPPORTED;
    void* result = plan.d.tensor.data;
    return cublasLtMatmul(handle_.get(), operation, alpha, plan.a.tensor.data, a.get(), plan.b.tensor.data,
                          b.get(), beta, result, d.get(), result, d.get(), &best.algo, workspace_.data(),
                          workspace_.size(), stream_.get());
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
  Buffer<std::byte> workspace_;
  Owned<cublasLtHandle_t> handle_{nullptr, cublasLtDestroy};
  std::set<std::tuple<DType, DType, Scaling, DType, bool>> warned_of_;
};

}  // namespace

std::unique_ptr<ProductBackend> make_cublaslt_backend(const std::shared_ptr<Device>& device,
                                                      const Context& context) {
  return std::make_unique<CublasLtBackend>(device, context);
}

}  // namespace fp8opt::detail
