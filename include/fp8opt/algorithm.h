// What an optimizer is: a built-in one with its settings, a Rule (rule.h), or an Optimizer (optimizer.h).
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "fp8opt/context.h"

namespace fp8opt {

// The settings that every optimizer has. Each uses those that it needs.
struct Hyperparameters {
  double lr = 1e-3;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
};

enum class OptimizerType : std::uint8_t {
  adamw,  // decay is decoupled
  adam,   // decay is added to the gradient
  sgd,
  lion,
  adagrad,
  muon,  // for matrices, with AdamW for the rest; it needs Context::products
};

// What the update of a matrix of r rows and c columns is multiplied by.
enum class MuonScaling : std::uint8_t {
  shape,        // sqrt(max(1, r / c)), the default of PyTorch and DeepSpeed
  match_adamw,  // 0.2 sqrt(max(r, c)), Moonshot's, with which AdamW's rate and decay carry over
  spectral,     // sqrt(max(r, c)), Megatron's default
  unit_rms,     // sqrt(r / c)
};

// The sets of (a, b, d) in NVIDIA's Emerging-Optimizers. `simple` is PyTorch's and DeepSpeed's.
enum class MuonCoefficients : std::uint8_t { simple, quintic, polar_express, deepseek_v4 };

namespace detail {

// As a member's initializer, this list would crash GCC 12 wherever a template writes Config{}.
inline std::vector<std::string> usual_adamw_patterns() {
  return {"*[eE]mbed*",      "*_emb",         "*_emb.*",        "*wte*",  "*wpe*",    "*lm_head*",
          "*output_layer*",  "head",          "head.*",         "*.head", "*.head.*", "output.weight",
          "*.output.weight", "shared.weight", "*.shared.weight"};
}

}  // namespace detail

// For a matrix with the unscaled, clipped gradient g, a step is:
// - `m = momentum * m + (1 - momentum) * g`. X is m, or with Nesterov `momentum * m + (1 - momentum) * g`.
// - X is divided by its Frobenius norm, or by `eps` if that is larger.
// - In each of `steps` iterations, with `R = X X'`, X becomes `(a + b R + d R^2) X`.
// - `w = w * (1 - lr * weight_decay) - lr * s * X`, where s is the `scaling` times `extra_scale`.
//
// A shape [..., r, c] is a batch of matrices, but [out, in, h, w] with h and w up to 16 is a convolution's
// filter, and one matrix. A single row or column is no matrix. The parts of a matrix that is split over ranks
// need the same number of replicas.
struct MuonConfig {
  double momentum = 0.95;
  bool nesterov = true;
  MuonScaling scaling = MuonScaling::shape;
  double extra_scale = 1;

  MuonCoefficients coefficients = MuonCoefficients::simple;
  std::vector<std::array<double, 3>> own_coefficients{};  // these replace the set, and the last repeats
  int steps = 0;                                          // 0 takes 5, or 10 for deepseek_v4
  double eps = 1e-7;                                      // the least norm that a matrix is divided by
  bool fp32_products = false;                             // otherwise bf16, wherever that is faster

  // AdamW takes what is no matrix, and what matches one of these, with the optimizer's betas, eps and decay.
  // Its group is named "adamw", or "NAME.adamw" for a named group under Muon. Define that group to give it
  // other settings or another optimizer.
  std::vector<std::string> adamw_patterns = detail::usual_adamw_patterns();
  // A named group's own rate comes first. Unset is the optimizer's rate.
  std::optional<double> adamw_lr{};
};

// A built-in optimizer.
struct OptimizerConfig : Hyperparameters {
  OptimizerType type = OptimizerType::adamw;
  bool bias_correction = true;  // Adam and AdamW
  double momentum = 0;          // SGD
  bool nesterov = false;        // SGD
};

// What a value of per-element state is like, which decides how it is compressed.
enum class SlotKind : std::uint8_t {
  momentum,  // signed; E4M3
  variance,  // never negative, and never rounded to zero beside a live value; FP16, or 8 bits when lean
  exact,     // fp32 in every state
  fine,      // signed, and too sensitive for 8 bits; FP16
};

// One of a rule's values for each element, such as Adam's m. It starts at zero.
struct Slot {
  const char* name;
  SlotKind kind;
};

inline constexpr std::size_t kMaxSlots = 3;

// The scalars of one parameter's update, where t counts its updates from 1.
template <class Real>
struct RuleStep {
  Real lr;
  Real weight_decay;
  Real beta1;
  Real beta2;
  Real one_minus_beta1;
  Real one_minus_beta2;
  Real eps;
  Real bias1;           // 1 - beta1^t
  Real inv_sqrt_bias2;  // 1 / sqrt(1 - beta2^t)
  Real t;
};

namespace detail {

struct CudaUpdateLaunch;

// Applies a rule to `count` elements, a multiple of 16. Slot k starts at slots + k * stride.
using RuleKernel = void (*)(const void* rule, const RuleStep<float>& step, float* weights, const float* grads,
                            float* slots, std::size_t stride, std::size_t count);

struct CompiledRule {
  std::shared_ptr<const void> functor;
  RuleKernel (*cpu_kernel)(InstructionSet) = nullptr;
  void (*cuda_update)(const void* rule, const CudaUpdateLaunch&) = nullptr;  // null without nvcc
};

}  // namespace detail

// An element-wise optimizer, as make_rule in rule.h returns it.
struct Rule {
  std::string name;
  std::vector<Slot> slots;
  Hyperparameters hyperparameters;
  detail::CompiledRule compiled;  // the library's own
};

class Optimizer;

// None, a built-in optimizer, a rule or a subclass.
using OptimizerChoice = std::variant<std::monostate, OptimizerConfig, Rule, std::shared_ptr<Optimizer>>;

}  // namespace fp8opt
