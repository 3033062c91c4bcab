// cuBLASLt's handle and descriptors, owned and checked.
#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "tensor/device.h"

namespace fp8opt::detail::lt {

// Throws DeviceError.
void check(cublasStatus_t status, std::string_view doing);

cudaDataType_t cuda_type(DType dtype);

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
void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute, Value value) {
  check(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value), "describing a matrix");
}

template <class Value>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
  check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
        "setting a preference");
}

// D = alpha * op(A) * op(B) + beta * C, where C lies as D does.
struct Call {
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t a;
  cublasLtMatrixLayout_t b;
  cublasLtMatrixLayout_t d;
};

// In bytes, of addresses and strides. That of D also holds for C.
struct Alignments {
  std::uint32_t a;
  std::uint32_t b;
  std::uint32_t d;

  auto operator<=>(const Alignments&) const = default;
};

struct Addresses {
  const float* alpha;
  const void* a;
  const void* b;
  const float* beta;
  const void* c;
  void* d;
};

// A handle and its workspace. The stream's device has to be current for each call.
class Library {
 public:
  // It keeps a reference to `stream`.
  Library(std::shared_ptr<Device> device, const CudaStream& stream);
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library();

  // Gives CUBLAS_STATUS_NOT_SUPPORTED if there is no kernel.
  cublasStatus_t choose(const Call& call, Alignments alignments, cublasLtMatmulAlgo_t& algorithm) const;
  cublasStatus_t multiply(const Call& call, const cublasLtMatmulAlgo_t& algorithm, const Addresses& addresses,
                          cudaStream_t stream) const;

 private:
  const CudaStream& stream_;
  Buffer<std::byte> workspace_;
  Owned<cublasLtHandle_t> handle_{nullptr, cublasLtDestroy};
};

}  // namespace fp8opt::detail::lt
