// An optimizer of your own that needs whole tensors. For an element-wise one, see rule.h.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/context.h"
#include "fp8opt/detail/macros.h"

namespace fp8opt {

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

// Such as LAMB. On a GPU it costs a host wait in each step. Unless it takes one tensor at a time, it also
// costs fp32 masters and an fp32 copy of the gradients, and keeps all state from being sharded.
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

  // Called for each step that is not skipped. On a GPU, queue the work on the context's stream. If it throws,
  // the FP8Optimizer refuses to step or save until a load succeeds. Under tensor parallelism it sees this
  // rank's part of each tensor.
  virtual void step(const std::vector<OptimizerTensor>& tensors, const Context& context) = 0;

  // Any other state, as bytes. If the ranks' bytes differ, the checkpoint resumes only on as many ranks.
  virtual std::string save_state() const { return {}; }
  // It runs before a load changes anything, and may throw to refuse it.
  virtual void load_state(const std::string& /*bytes*/) {}

  // If so, its state is compressed, and is sharded by whole tensors. Each call of step() then gets one of
  // this rank's tensors, decoded into memory that the next one reuses.
  virtual bool takes_one_tensor_at_a_time() const { return false; }
  // How a slot is compressed in that case.
  virtual SlotKind kind_of_slot(const std::string& /*slot*/) const { return SlotKind::exact; }

  const Hyperparameters& hyperparameters() const { return hyperparameters_; }

 private:
  Hyperparameters hyperparameters_;
};

}  // namespace fp8opt
