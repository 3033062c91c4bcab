// A cuBLASLt that refuses what the manual says it refuses, and reads operands and scales in the manual's
// layouts. It uses nothing in layers/.
#include <cublasLt.h>
#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <vector>

#include "tests/emulation/emulation.h"
#include "tests/layers/stand_in/accumulator.h"
#include "tests/layers/stand_in/codes.h"
#include "tests/layers/stand_in/kernel_gaps.h"

struct LtHandle {};

struct LtLayout {
  cudaDataType_t type;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t ld;
  std::int32_t batch_count = 1;
  std::int64_t batch_offset = 0;
};

struct LtOperation {
  struct Side {
    std::int32_t transpose = CUBLAS_OP_N;
    std::int32_t scale_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
    const void* scales = nullptr;
  };

  Side a, b;
  std::int32_t pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  std::uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct LtPreference {
  cublasLtMatmulAlgo_t limits{0, {256, 256, 256, 256}};
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
};

namespace fp8opt::emulation {
namespace {

constexpr int kScalar = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
constexpr int kVec16 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
constexpr int kVec32 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
constexpr int kVec128 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
constexpr int kBlock128 = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;

int bits_of(cudaDataType_t type) { return encoding_of(type).bits(); }
bool aligned(const void* pointer, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}
std::int64_t column_bytes(const LtLayout& layout) { return layout.ld * bits_of(layout.type) / 8; }
std::int64_t batch_bytes(const LtLayout& layout) { return layout.batch_offset * bits_of(layout.type) / 8; }
std::int64_t groups_of(std::int64_t size, std::int64_t count) { return (count + size - 1) / size; }

// A or B, as M x K or N x K.
struct Factor {
  LtLayout layout;
  LtOperation::Side side;
  bool k_is_contiguous;
  const void* data;

  std::int64_t outer() const { return k_is_contiguous ? layout.cols : layout.rows; }
  std::int64_t depth() const { return k_is_contiguous ? layout.rows : layout.cols; }

  std::int64_t tiled(std::int64_t i, std::int64_t k, std::int64_t block) const {
    const std::int64_t j = k / block;
    const std::int64_t tiles_across = groups_of(4, groups_of(block, depth()));
    return (i / 128 * tiles_across + j / 4) * 512 + i % 32 * 16 + i % 128 / 32 * 4 + j % 4;
  }

  double scale(std::int64_t i, std::int64_t k) const {
    switch (side.scale_mode) {
      case kVec16: return std::abs(read_value(side.scales, tiled(i, k, 16), CUDA_R_8F_E4M3));
      case kVec32: {
        const int code = read<std::uint8_t>(side.scales, tiled(i, k, 32));
        return code == 0xFF ? NAN : std::ldexp(1.0, code - 127);
      }
      case kVec128: return read<float>(side.scales, k / 128 * outer() + i);
      case kBlock128: return read<float>(side.scales, i / 128 * 4 * groups_of(512, depth()) + k / 128);
      default: return side.scales == nullptr ? 1 : read<float>(side.scales, 0);
    }
  }

  // Without their scales.
  std::vector<double> decode() const {
    std::vector<double> values;
    for (std::int64_t i = 0; i < outer(); ++i) {
      for (std::int64_t k = 0; k < depth(); ++k) {
        const std::int64_t index = k_is_contiguous ? i * layout.ld + k : k * layout.ld + i;
        values.push_back(read_value(data, index, layout.type));
      }
    }
    return values;
  }

  // The scale of each run of values along K.
  std::vector<double> scales(std::int64_t run) const {
    std::vector<double> found;
    for (std::int64_t i = 0; i < outer(); ++i) {
      for (std::int64_t k = 0; k < depth(); k += run) found.push_back(scale(i, k));
    }
    return found;
  }
};

struct Problem {
  Problem(const LtOperation& description, const LtLayout& a_layout, const LtLayout& b_layout,
          const LtLayout& d_layout)
      : operation(description),
        a{a_layout, operation.a, operation.a.transpose == CUBLAS_OP_T, nullptr},
        b{b_layout, operation.b, operation.b.transpose == CUBLAS_OP_N, nullptr},
        d(d_layout) {}

  bool narrow() const { return bits_of(a.layout.type) <= 8; }

  // How many products add up before their sum is scaled.
  std::int64_t run() const {
    if (a.side.scale_mode == kVec16) return 16;
    return a.side.scale_mode == kVec32 ? 32 : kPromotedDepth;
  }

  LtOperation operation;
  Factor a, b;
  LtLayout d;
  bool has_narrow_accumulator = narrow() && machine().compute_capability < 100;
};

const char* wide_fault(const Problem& problem) {
  const cudaDataType_t type = problem.a.layout.type;
  if (problem.b.layout.type != type) return "A and B have different types";
  if (problem.d.type != type && problem.d.type != CUDA_R_32F) return "D is neither fp32 nor of A's type";
  if (type == CUDA_R_16BF && machine().compute_capability < 80) return "bf16 needs 8.0";
  if (problem.a.side.scales != nullptr || problem.b.side.scales != nullptr)
    return "a wide matrix has a scale";
  return nullptr;
}

const char* scaling_fault(const Problem& problem) {
  const int capability = machine().compute_capability;
  const int a = problem.a.side.scale_mode;
  const int b = problem.b.side.scale_mode;
  if ((problem.a.layout.type == CUDA_R_4F_E2M1) != (a == kVec16)) return "FP4 and its scales go together";
  if (!aligned(problem.a.side.scales, 16) || !aligned(problem.b.side.scales, 16))
    return "a scale is misaligned";
  if (a == kScalar || b == kScalar) return a == b ? nullptr : "scalar and block scales are mixed";
  if (problem.a.side.scales == nullptr || problem.b.side.scales == nullptr) return "block scales are null";
  if (a == kVec16 || a == kVec32 || b == kVec16 || b == kVec32) {
    return a == b && capability >= 100 ? nullptr : "16- and 32-element blocks need 10.0, and one mode";
  }
  if (capability != 90) return "128-element blocks need 9.0";
  if (a == kBlock128 && b == kBlock128) return "both operands have 128x128 blocks";
  return problem.d.rows % 4 == 0 && problem.d.cols % 4 == 0 ? nullptr : "M or N is not a multiple of 4";
}

const char* narrow_fault(const Problem& problem) {
  const cudaDataType_t a = problem.a.layout.type;
  const cudaDataType_t b = problem.b.layout.type;
  if (machine().compute_capability < 89) return "FP8 needs 8.9";
  if (bits_of(a) != bits_of(b)) return "A and B differ in width";
  if (a == CUDA_R_8F_E5M2 && b == CUDA_R_8F_E5M2) return "both operands are E5M2";
  if (bits_of(problem.d.type) < 16) return "D is narrow";
  if (a == CUDA_R_4F_E2M1 && problem.d.type == CUDA_R_16F) return "FP4 gives no FP16";  // Transformer Engine
  if (!problem.a.k_is_contiguous || !problem.b.k_is_contiguous) return "the layout is not TN";
  for (const LtLayout& layout : {problem.a.layout, problem.b.layout, problem.d}) {
    if (layout.ld * bits_of(layout.type) % 128 != 0)
      return "a leading dimension is not a multiple of 16 bytes";
  }
  return scaling_fault(problem);
}

const char* fault_of(const Problem& problem) {
  const bool fits = problem.a.depth() == problem.b.depth() && problem.a.outer() == problem.d.rows &&
                    problem.b.outer() == problem.d.cols;
  if (!fits || problem.a.depth() == 0) return "the shapes do not fit together";
  if (problem.a.layout.batch_count != problem.d.batch_count ||
      problem.b.layout.batch_count != problem.d.batch_count)
    return "the batches differ in size";
  const bool has_bias = problem.operation.epilogue == CUBLASLT_EPILOGUE_BIAS;
  if (has_bias != (problem.operation.bias != nullptr)) return "the bias and the epilogue disagree";
  return problem.narrow() ? narrow_fault(problem) : wide_fault(problem);
}

// The test fails, or else the layers would hide the fault behind their slower path.
cublasStatus_t refuse(const char* fault) {
  ADD_FAILURE() << "cuBLASLt refuses this: " << fault;
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

bool is_missing(const Problem& problem, KernelGap::Report report) {
  const Kernel kernel{problem.a.layout.type, problem.d.type, problem.operation.bias != nullptr};
  return kernel_gap.report == report && kernel_gap.contains && kernel_gap.contains(kernel);
}

double exact_dot(const double* a, const double* b, std::int64_t depth) {
  return std::inner_product(a, a + depth, b, 0.0);
}

void compute(const Problem& problem, float alpha, float beta, const void* c, void* d) {
  const std::int64_t depth = problem.a.depth();
  const std::int64_t run = problem.run();
  const std::int64_t runs = groups_of(run, depth);
  const std::vector<double> a = problem.a.decode(), a_scales = problem.a.scales(run);
  const std::vector<double> b = problem.b.decode(), b_scales = problem.b.scales(run);
  const auto dot = problem.has_narrow_accumulator ? narrow_dot : exact_dot;
  const cudaDataType_t bias_type =
      problem.narrow() && problem.d.type == CUDA_R_32F ? CUDA_R_16BF : problem.d.type;
  for (std::int64_t n = 0; n < problem.d.cols; ++n) {
    for (std::int64_t m = 0; m < problem.d.rows; ++m) {
      const std::int64_t index = n * problem.d.ld + m;
      double sum = 0;
      for (std::int64_t k = 0; k < depth; k += run) {
        const double scale = alpha * a_scales[m * runs + k / run] * b_scales[n * runs + k / run];
        sum += scale * dot(&a[m * depth + k], &b[n * depth + k], std::min(run, depth - k));
      }
      if (beta != 0) sum += beta * read_value(c, index, problem.d.type);
      if (problem.operation.bias != nullptr) sum += read_value(problem.operation.bias, m, bias_type);
      write_value(static_cast<float>(sum), d, index, problem.d.type);
    }
  }
}

void compute_batch(Problem problem, float alpha, float beta, const void* c, void* d) {
  for (int matrix = 0; matrix < problem.d.batch_count; ++matrix) {
    const std::int64_t start = matrix * batch_bytes(problem.d);
    compute(problem, alpha, beta, static_cast<const char*>(c) + start, static_cast<char*>(d) + start);
    for (Factor* factor : {&problem.a, &problem.b})
      factor->data = static_cast<const char*>(factor->data) + batch_bytes(factor->layout);
  }
}

template <class T>
cublasStatus_t assign(T& field, const void* value, std::size_t bytes) {
  if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t create(T** handle, T value = {}) {
  *handle = new T(value);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy(T* handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace
}  // namespace fp8opt::emulation

using namespace fp8opt::emulation;

std::size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "refused by the stand-in"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy(operation); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t /*compute*/,
                                        cudaDataType_t scale) {
  return scale == CUDA_R_32F ? create(operation) : refuse("alpha and beta are not fp32");
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType_t type,
                                          std::uint64_t rows, std::uint64_t cols, std::int64_t ld) {
  const LtLayout value{type, static_cast<std::int64_t>(rows), static_cast<std::int64_t>(cols), ld};
  return ld >= value.rows ? create(layout, value) : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* value,
                                                std::size_t bytes) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return assign(layout->batch_count, value, bytes);
  return assign(layout->batch_offset, value, bytes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute, const void* value,
                                              std::size_t bytes) {
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_POINTER_MODE: return assign(operation->pointer_mode, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSA: return assign(operation->a.transpose, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return assign(operation->b.transpose, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(operation->epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(operation->bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return assign(operation->a.scales, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return assign(operation->b.scales, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_MODE: return assign(operation->a.scale_mode, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_MODE: return assign(operation->b.scale_mode, value, bytes);
  }
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, std::size_t bytes) {
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return assign(preference->reductions, value, bytes);
  cublasLtMatmulAlgo_t& limits = preference->limits;
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return assign(limits.workspace_bytes, value, bytes);
  return assign(limits.alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  *found = 0;
  ++kernel_searches;
  if (c->type != d->type) return refuse("C and D have different types");
  const Problem problem(*operation, *a, *b, *d);
  if (const char* fault = fault_of(problem)) return refuse(fault);
  if (d->type != CUDA_R_32F && preference->reductions != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) {
    return refuse("partial sums might be rounded to D's type");
  }
  if (is_missing(problem, KernelGap::Report::by_heuristic)) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (is_missing(problem, KernelGap::Report::by_empty_list)) return CUBLAS_STATUS_SUCCESS;
  results->algo = preference->limits;
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algo, void* workspace, std::size_t workspace_bytes,
                              cudaStream_t stream) {
  Problem problem(*operation, *a_layout, *b_layout, *d_layout);
  problem.a.data = a;
  problem.b.data = b;
  if (const char* fault = fault_of(problem)) return refuse(fault);
  if (is_missing(problem, KernelGap::Report::by_matmul)) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (!aligned(workspace, 256) || workspace_bytes < algo->workspace_bytes)
    return refuse("the workspace is unfit");

  const void* pointers[] = {a, b, c, d};
  const LtLayout* layouts[] = {a_layout, b_layout, c_layout, d_layout};
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t promised = algo->alignments[i];
    if (!aligned(pointers[i], promised) ||
        (column_bytes(*layouts[i]) | batch_bytes(*layouts[i])) % promised != 0) {
      return refuse("a matrix is less aligned than the preference promised");
    }
    if (problem.narrow() && !aligned(pointers[i], 16)) return refuse("a matrix is not aligned to 16 bytes");
  }

  // Scalars on the host are read now, and those on the device when the product runs.
  const bool on_host = operation->pointer_mode == CUBLASLT_POINTER_MODE_HOST;
  const float host_alpha = on_host ? *static_cast<const float*>(alpha) : 0;
  const float host_beta = on_host ? *static_cast<const float*>(beta) : 0;
  const cudaError_t status = enqueue(stream, [=] {
    compute_batch(problem, on_host ? host_alpha : read<float>(alpha, 0),
                  on_host ? host_beta : read<float>(beta, 0), c, d);
    return true;
  });
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}
