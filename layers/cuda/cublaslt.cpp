#include "layers/cuda/cublaslt.h"

#include <tuple>
#include <utility>

#include "base/text.h"

namespace fp8opt::detail::lt {

void check(cublasStatus_t status, std::string_view doing) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail<DeviceError>("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status));
  }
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

Library::Library(std::shared_ptr<Device> device, const CudaStream& stream)
    : stream_(stream),
      workspace_(std::move(device), FP8OPT_CUBLASLT_WORKSPACE_BYTES, "cuBLASLt's workspace") {
  const DeviceGuard guard(stream_.device());
  handle_ = create(cublasLtCreate, cublasLtDestroy);
}

Library::~Library() {
  if (!stream_.in_own_process()) std::ignore = handle_.release();
}

cublasStatus_t Library::choose(const Call& call, Alignments alignments,
                               cublasLtMatmulAlgo_t& algorithm) const {
  const auto preference = create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
  set(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_.size()});
  // Otherwise a split product may keep its partial sums in the result's type, or add them in place.
  set(preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // Otherwise it assumes 256 bytes.
  set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments.a);
  set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments.b);
  set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments.d);
  set(preference.get(), CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments.d);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), call.operation, call.a, call.b, call.d, call.d, preference.get(), 1, &best, &found);
  algorithm = best.algo;
  return status == CUBLAS_STATUS_SUCCESS && found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : status;
}

cublasStatus_t Library::multiply(const Call& call, const cublasLtMatmulAlgo_t& algorithm,
                                 const Addresses& addresses, cudaStream_t stream) const {
  return cublasLtMatmul(handle_.get(), call.operation, addresses.alpha, addresses.a, call.a, addresses.b,
                        call.b, addresses.beta, addresses.c, call.d, addresses.d, call.d, &algorithm,
                        workspace_.data(), workspace_.size(), stream);
}

}  // namespace fp8opt::detail::lt
