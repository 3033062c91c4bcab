// The three products of a linear layer, on one rank's part of it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "fp8opt/layers.h"
#include "layers/operand_caster.h"
#include "layers/workspace.h"

namespace fp8opt::detail {

// The checked arguments of a forward or a backward pass. Those that are optional may be empty.
struct LinearCall {
  TensorRef x;
  TensorRef weight;
  TensorRef transposed;
  TensorRef bias;
  TensorRef y;  // in a backward pass, its gradient

  TensorRef dx;
  TensorRef weight_grad;
  TensorRef bias_grad;
  bool accumulate = false;
};

class LocalLinear {
 public:
  // `what` starts its messages. Throws if the backend has no products for this recipe or these sizes.
  LocalLinear(Workspace& workspace, const LinearOptions& options, std::int64_t in, std::int64_t out,
              std::string what);

  // Throws ArgumentError if the backend cannot read a weight where it lies.
  void check_weight(const TensorRef& weight) const;

  void forward(const LinearCall& call);
  void backward(const LinearCall& call);

  std::string save_state() const;
  void load_state(std::string_view bytes);

 private:
  void input_gradient(const Operand& dy, const LinearCall& call);
  void weight_gradient(const TensorRef& x, const TensorRef& dy, const std::optional<Operand>& dy_by_rows,
                       const LinearCall& call);
  void count_product(const LinearCall& call);
  std::optional<NoiseKey> noise(int use) const;
  void adopt_state(std::string_view bytes);

  Workspace& workspace_;
  std::string what_;
  std::uint64_t seed_;
  std::uint64_t noise_id_;
  std::int64_t backward_passes_ = 0;

  OperandCaster input_;
  OperandCaster weight_;
  OperandCaster grad_;
  std::optional<OperandCaster> wide_;  // for the weight gradient, where the recipe keeps that in 16 bits
  bool is_fp4_;  // gradients are rounded stochastically, and the weight gradient's operands transformed
};

}  // namespace fp8opt::detail
