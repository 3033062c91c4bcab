// Muon's products on a GPU. In cuBLASLt's column-major terms each is its transpose, so A is `right`.
#include <map>

#include "base/text.h"
#include "layers/cuda/cublaslt.h"
#include "layers/matrix_products.h"

namespace fp8opt::detail {
namespace {

// Column-major matrices as they are stored, without their address.
struct BatchLayout {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t column_stride;
  std::int64_t matrix_stride;
  bool transposed;

  auto operator<=>(const BatchLayout&) const = default;
};

// All that the choice of a kernel depends on.
struct BatchProblem {
  DType dtype;
  std::int64_t count;
  BatchLayout a;
  BatchLayout b;
  BatchLayout d;
  lt::Alignments alignments;

  auto operator<=>(const BatchProblem&) const = default;
};

BatchProblem problem_of(const MatrixProducts::Product& product) {
  const auto layout = [](const MatrixProducts::Matrices& matrices, std::int64_t rows, std::int64_t cols) {
    if (matrices.transposed) std::swap(rows, cols);
    return BatchLayout{cols, rows, matrices.row_stride, matrices.matrix_stride, matrices.transposed};
  };
  const auto alignment = [&](const MatrixProducts::Matrices& matrices) {
    constexpr std::uint64_t kLargest = 256;
    const std::uint64_t bits = reinterpret_cast<std::uintptr_t>(matrices.data) | kLargest |
                               code_bytes(product.dtype, matrices.row_stride | matrices.matrix_stride);
    return static_cast<std::uint32_t>(bits & -bits);
  };
  return {product.dtype,
          product.count,
          layout(product.right, product.depth, product.cols),
          layout(product.left, product.rows, product.depth),
          layout(product.result, product.rows, product.cols),
          {alignment(product.right), alignment(product.left),
           std::min(alignment(product.result), alignment(product.addend))}};
}

class BatchKernel {
 public:
  BatchKernel(const lt::Library& library, const BatchProblem& problem)
      : a_(describe(problem, problem.a)), b_(describe(problem, problem.b)), d_(describe(problem, problem.d)) {
    const auto operation = [](const BatchLayout& layout) -> std::int32_t {
      return layout.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    lt::set(operation_.get(), CUBLASLT_MATMUL_DESC_TRANSA, operation(problem.a));
    lt::set(operation_.get(), CUBLASLT_MATMUL_DESC_TRANSB, operation(problem.b));
    lt::check(library.choose(call(), problem.alignments, algorithm_),
              fmt::format("choosing a kernel for Muon, to compute a batch of {} {} matrices of {} x {}",
                          problem.count, name_of(problem.dtype), problem.d.cols, problem.d.rows));
  }

  lt::Call call() const { return {operation_.get(), a_.get(), b_.get(), d_.get()}; }
  const cublasLtMatmulAlgo_t& algorithm() const { return algorithm_; }

 private:
  static lt::Owned<cublasLtMatrixLayout_t> describe(const BatchProblem& problem, const BatchLayout& stored) {
    auto layout = lt::create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy,
                             lt::cuda_type(problem.dtype), stored.rows, stored.cols, stored.column_stride);
    lt::set(layout.get(), CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(problem.count));
    lt::set(layout.get(), CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stored.matrix_stride);
    return layout;
  }

  // This type of computation never rounds fp32 operands to TF32.
  lt::Owned<cublasLtMatmulDesc_t> operation_ =
      lt::create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  lt::Owned<cublasLtMatrixLayout_t> a_;
  lt::Owned<cublasLtMatrixLayout_t> b_;
  lt::Owned<cublasLtMatrixLayout_t> d_;
  cublasLtMatmulAlgo_t algorithm_{};
};

class CublasLtProducts final : public MatrixProducts {
 public:
  explicit CublasLtProducts(const Context& context)
      : stream_(context), library_(make_device(context), stream_) {}

  bool prefers_bf16() const override { return true; }  // as does every GPU that the library runs on

  void multiply(const Product& product, void* stream) override {
    if (product.dtype != DType::f32 && product.dtype != DType::bf16) {
      fail("matrix_products multiplies only f32 and bf16 matrices on a GPU, but was given {}",
           name_of(product.dtype));
    }
    stream_.require_own_process();
    const DeviceGuard guard(stream_.device());
    const BatchProblem problem = problem_of(product);
    const BatchKernel& kernel = kernels_.try_emplace(problem, library_, problem).first->second;
    const void* addend = product.beta != 0 ? product.addend.data : product.result.data;
    const lt::Addresses addresses{&product.alpha, product.right.data, product.left.data, &product.beta,
                                  addend,         product.result.data};
    lt::check(
        library_.multiply(kernel.call(), kernel.algorithm(), addresses, static_cast<cudaStream_t>(stream)),
        "multiplying Muon's matrices");
  }

 private:
  CudaStream stream_;
  lt::Library library_;
  std::map<BatchProblem, BatchKernel> kernels_;  // kept, so that later steps only launch
};

}  // namespace

std::shared_ptr<MatrixProducts> make_cublaslt_products(const Context& context) {
  return std::make_shared<CublasLtProducts>(context);
}

}  // namespace fp8opt::detail
