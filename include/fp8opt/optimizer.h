// The two ways to bring an optimizer: an element-wise Rule (see rule.h), or an Optimizer subclass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/context.h"
#include "fp8opt/detail/macros.h"

namespace fp8opt {

// What a value of per-element state is like, which decides how it is compressed.
enum class SlotKind : std::uint8_t {
  momentum,  // signed; E4M3
  variance,  // never negative, and never rounded to zero beside a live value; FP16, or 8 bits when lean
  exact,     // fp32 in every state
};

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

// One trainable parameter as an Optimizer sees it. The pointers are in the backend's memory and never move.
struct OptimizerTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  std::int64_t size = 0;
  std::string group;

  float* master = nullptr;
  float* grad = nullptr;      // unscaled and clipped; scratch that may be overwritten
  std::vector<float*> slots;  // one for each of Optimizer::slots(), zero at first

  bool has_grad = false;            // if not, leave the tensor alone
  std::int64_t t = 0;               // its updates, this one included
  Hyperparameters hyperparameters;  // its group's, with the schedule applied
};

// An optimizer that needs whole tensors, such as LAMB or Muon. It costs fp32 masters, an fp32 copy of the
// gradients and, on a GPU, a host wait in each step.
class FP8OPT_API Optimizer {
 public:
  explicit Optimizer(const Hyperparameters& hyperparameters = {}) : hyperparameters_(hyperparameters) {}
  virtual ~Optimizer() = default;

  // A checkpoint's state loads only into an optimizer of the same name.
  virtual std::string name() const = 0;

  // Per-element fp32 state, at most kMaxSlots, that the library allocates, saves and reshards.
  virtual std::vector<std::string> slots() const { return {}; }

  // Called when the masters exist, and again if FP8Optimizer::take_weights moves an f32 weight,
  // which is its own master.
  virtual void attach(const std::vector<OptimizerTensor>& /*tensors*/, const Context& /*context*/) {}

  // Called for each step that is not skipped. On a GPU, queue the work on the context's stream.
  virtual void step(const std::vector<OptimizerTensor>& tensors, const Context& context) = 0;

  // Any other state, as bytes. load_state runs before a load changes anything, and may throw to refuse it.
  virtual std::string save_state() const { return {}; }
  virtual void load_state(const std::string& /*bytes*/) {}

  const Hyperparameters& hyperparameters() const { return hyperparameters_; }

 private:
  Hyperparameters hyperparameters_;
};

}  // namespace fp8opt
