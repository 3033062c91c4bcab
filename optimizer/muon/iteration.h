// The Newton-Schulz iteration, over products that are lent.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "fp8opt/algorithm.h"
#include "fp8opt/products.h"
#include "optimizer/matrices.h"
#include "optimizer/matrix_passes.h"
#include "tensor/device.h"

namespace fp8opt::detail {

using Coefficients = std::array<double, 3>;

// Those of each step.
std::vector<Coefficients> coefficients_of(const MuonConfig& muon);

double scale_of(const MuonConfig& muon, MatrixShape shape);

// Matrices that are iterated together. The products are always asked for all `count` of them, however many
// are there, because a vendor may round otherwise for another count.
struct Batch {
  MatrixShape shape;
  std::int64_t count;
  DType dtype;
  std::vector<Coefficients> steps;
  double least_norm;
  double scale;  // of the result

  std::int64_t scratch_bytes() const;
};

class Iteration {
 public:
  // `scratch_bytes` is enough for every batch that it will get.
  Iteration(const Context& context, std::shared_ptr<Device> device, MatrixPasses& passes,
            std::int64_t scratch_bytes);

  std::int64_t bytes() const { return std::ssize(scratch_); }

  // Replaces each of the first `filled` matrices, which lie end to end, with the scaled result.
  void run(const Batch& batch, float* matrices, std::int64_t filled);

 private:
  class Run;

  std::shared_ptr<MatrixProducts> products_;
  void* stream_;
  std::shared_ptr<Device> device_;
  MatrixPasses& passes_;
  Buffer<std::uint8_t> scratch_;
};

}  // namespace fp8opt::detail
