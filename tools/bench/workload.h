// Weights and gradients with random values, which are the same on every backend.
#pragma once

#include <cstdint>
#include <vector>

#include "fp8opt/context.h"
#include "fp8opt/parameter.h"
#include "tensor/device.h"
#include "tools/bench/gpt2_shapes.h"

namespace fp8opt::tools {

// Tensors that are alike in all but their names, values included.
struct TensorKind {
  Shape shape;
  std::int64_t count = 1;
  DType weight = DType::bf16;
  Scaling scaling = Scaling::tensor_pow2;  // of the weight
  DType grad = DType::bf16;
  bool transposed = false;  // with a transposed copy of the weight
  bool misaligned = false;  // weights and gradients start one element past a multiple of 16 bytes
  bool sparse = false;      // only every eighth row has a gradient, as in an embedding
};

struct WorkloadOptions {
  std::int64_t alignment = 64;  // of each array
  // Keeps the norm of 2^31 gradients under 1. Otherwise they are also the first masters, which saves an
  // array.
  bool small_gradients = false;
};

// Aligned as by PyTorch's allocator, and never clipped at 1, so that the CPU can check one tensor alone.
inline constexpr WorkloadOptions kGpuWorkload{.alignment = 512, .small_gradients = true};

class Workload {
 public:
  explicit Workload(const std::vector<TensorKind>& kinds, const Context& context = {},
                    const WorkloadOptions& options = {});

  // The last of kind K is named "tensor.K", and those before it "tensor.K.N".
  const std::vector<Parameter>& parameters() const { return parameters_; }
  std::int64_t elements() const { return elements_; }
  // Of weights and gradients, with their scales and without padding.
  std::int64_t bytes() const { return bytes_; }

  // Every weight and gradient, with their scales.
  std::vector<std::uint8_t> read() const { return memory_.read(); }
  // One parameter's weight and transposed copy, with their scales.
  std::vector<std::uint8_t> read_weight(std::size_t parameter) const;

 private:
  void lay_out(const std::vector<TensorKind>& kinds);
  std::uint8_t* take(std::int64_t bytes, std::int64_t offset = 0);
  TensorView take_view(const Shape& shape, DType dtype, Scaling scaling, bool misaligned);
  void fill(const std::vector<TensorKind>& kinds);

  WorkloadOptions options_;
  std::shared_ptr<detail::Device> device_;
  detail::Buffer<std::uint8_t> memory_;
  std::int64_t used_ = 0;
  std::int64_t bytes_ = 0;
  std::int64_t elements_ = 0;
  std::vector<Parameter> parameters_;
  std::vector<detail::Range> weight_bytes_;
  std::vector<detail::Buffer<float>> initial_;  // for each kind, beside small gradients
};

// A kind for each shape. Vectors are bf16 beside matrices of 8 bits or fewer, and otherwise like them.
std::vector<TensorKind> kinds_of(const std::vector<Shape>& shapes, DType matrices);

// Normal, and the same on every call.
std::vector<float> random_values(std::int64_t count, float deviation);

}  // namespace fp8opt::tools
