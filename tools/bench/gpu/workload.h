// Weights and gradients with random values, which are the same on every backend.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fp8opt/fp8opt.h"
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

class Workload {
 public:
  Workload(const std::vector<TensorKind>& kinds, const Context& context);

  // Named "KIND.N" after their kind's index, where the last of each kind has N = 0.
  const std::vector<Parameter>& parameters() const { return parameters_; }

  // Every weight and gradient, with their scales.
  std::vector<std::uint8_t> read() const { return memory_.read(); }
  // One parameter's weight and transposed copy, with their scales.
  std::vector<std::uint8_t> read_weight(std::size_t parameter) const;

 private:
  void lay_out(const std::vector<TensorKind>& kinds);
  std::uint8_t* take(std::int64_t bytes, std::int64_t offset = 0);
  TensorView take_view(const Shape& shape, DType dtype, Scaling scaling, bool misaligned);
  void fill(const TensorKind& kind, Parameter* parameters);

  std::shared_ptr<detail::Device> device_;
  detail::Buffer<std::uint8_t> memory_;
  std::int64_t used_ = 0;
  std::vector<Parameter> parameters_;
  std::vector<detail::Range> weight_bytes_;
  std::vector<detail::Buffer<float>> initial_;  // for each kind
};

// The same values on every call, between -limit and limit, and denser near zero.
std::vector<float> random_values(std::int64_t count, float limit, std::uint64_t seed);

// The bits of a parameter's master and of its slots, which are Adam's unless others are named.
std::vector<std::uint32_t> state_of(const FP8Optimizer& optimizer, const std::string& name,
                                    const std::vector<std::string>& slots = {"m", "v"});

}  // namespace fp8opt::tools
