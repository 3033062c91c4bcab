// Autograd's call when a parameter's gradient is complete. A tensor has room for one such hook.
#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/types.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "fp8opt/error.h"

namespace fp8opt::detail {

struct HookedTensor {
  std::size_t index;  // what the receiver is told
  std::string name;
  torch::Tensor weight;
};

class TorchHooks {
 public:
  using Receiver = std::function<void(std::size_t index)>;

  // Either every tensor gets a hook, or none does.
  explicit TorchHooks(std::vector<HookedTensor> tensors) : tensors_(std::move(tensors)) {
    for (const HookedTensor& tensor : tensors_) {
      if (slot_of(tensor) == nullptr || hook_of(tensor) != nullptr) continue;
      throw ArgumentError("parameter '" + tensor.name +
                          "': it already has a hook after its gradient's accumulation, and libtorch keeps "
                          "only one; remove it, or borrow the gradients");
    }
    for (const HookedTensor& tensor : tensors_) {
      torch::autograd::impl::set_post_acc_grad_hooks(tensor.weight,
                                                     std::make_unique<Hook>(*this, tensor.index));
    }
  }
  TorchHooks(const TorchHooks&) = delete;
  TorchHooks& operator=(const TorchHooks&) = delete;

  ~TorchHooks() {
    for (const HookedTensor& tensor : tensors_) {
      if (owns(tensor)) remove(tensor);
    }
  }

  // An earlier optimizer's hooks would take the gradients away from a new one that borrows them.
  static void remove_any(const std::vector<HookedTensor>& tensors) {
    for (const HookedTensor& tensor : tensors) {
      if (hook_of(tensor) != nullptr) remove(tensor);
    }
  }

  void send_to(Receiver receiver) noexcept { receiver_ = std::move(receiver); }

  void require_in_place() const {
    for (const HookedTensor& tensor : tensors_) {
      if (owns(tensor)) continue;
      throw ArgumentError("parameter '" + tensor.name +
                          "': its gradients now go to a newer optimizer, or to another hook");
    }
  }

 private:
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    Hook(TorchHooks& hooks, std::size_t place) : owner(hooks), index(place) {}

    void operator()(const torch::Tensor& /*weight*/) override {
      const std::lock_guard<std::mutex> lock(owner.mutex_);  // autograd may run on several threads
      owner.receiver_(index);
    }

    TorchHooks& owner;
    std::size_t index;
  };

  static const torch::autograd::PostAccumulateGradHook* slot_of(const HookedTensor& tensor) {
    if (torch::autograd::impl::get_autograd_meta(tensor.weight) == nullptr) return nullptr;
    return torch::autograd::impl::post_acc_grad_hooks(tensor.weight).get();
  }

  static const Hook* hook_of(const HookedTensor& tensor) {
    return dynamic_cast<const Hook*>(slot_of(tensor));
  }

  static void remove(const HookedTensor& tensor) {
    torch::autograd::impl::post_acc_grad_hooks(tensor.weight).reset();
  }

  bool owns(const HookedTensor& tensor) const {
    const Hook* hook = hook_of(tensor);
    return hook != nullptr && &hook->owner == this;
  }

  std::vector<HookedTensor> tensors_;
  Receiver receiver_;
  std::mutex mutex_;
};

}  // namespace fp8opt::detail
