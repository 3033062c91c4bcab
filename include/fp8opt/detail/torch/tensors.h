// A model's tensors as views.
#pragma once

#include <torch/ordered_dict.h>
#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fp8opt/detail/torch/hooks.h"
#include "fp8opt/error.h"
#include "fp8opt/fp8_optimizer.h"

namespace fp8opt::detail {

using NamedTensors = torch::OrderedDict<std::string, torch::Tensor>;

// Checkpoints keep this text, so it does not depend on how libtorch prints.
inline std::string sizes_text(const torch::Tensor& tensor) {
  std::string text;
  for (const std::int64_t size : tensor.sizes()) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return '[' + text + ']';
}

// What changes when libtorch writes a tensor, or gives it other memory.
class TensorStamp {
 public:
  explicit TensorStamp(const torch::Tensor& tensor)
      : storage_(tensor.storage().getWeakStorageImpl()), version_(version_of(tensor)) {}

  bool matches(const torch::Tensor& tensor) const {
    return storage_._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl() &&
           version_ == version_of(tensor);
  }

 private:
  static std::int64_t version_of(const torch::Tensor& tensor) {
    return tensor.is_inference() ? 0 : tensor._version();
  }

  // set_data leaves the version, and new memory may have the old address. This keeps no data alive.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::int64_t version_;
};

// Follows the parameters' weights, which the loop may write or move, and their gradients, which autograd may
// move or leave undefined.
class TorchParameters {
 public:
  TorchParameters(const NamedTensors& named, const std::function<void(Parameter&)>& describe) {
    std::map<const void*, std::size_t> first_at;
    for (const auto& item : named) {
      const torch::Tensor& weight = item.value();
      if (!weight.defined()) continue;  // such as the bias of a layer that has none
      if (entries_.empty()) device_ = weight.device();
      Parameter parameter;
      parameter.name = item.key();
      parameter.weight = view_of(weight, parameter.name, "weight");
      parameter.shape = weight.sizes().vec();
      parameter.frozen = !weight.requires_grad();
      if (describe) describe(parameter);

      const std::size_t first = first_at.try_emplace(parameter.weight.data, entries_.size()).first->second;
      const bool tied = first != entries_.size() && weight.numel() != 0;
      if (tied && !entries_[first].weight.is_same(weight) && weight.requires_grad()) {
        refuse(parameter.name, "it shares memory with '" + entries_[first].parameter.name +
                                   "' but has a gradient of its own; register one tensor under both names");
      }
      if (tied) entries_[first].other_names.push_back(parameter.name);
      entries_.push_back({std::move(parameter), weight, weight.sizes().vec(), weight.scalar_type(),
                          TensorStamp(weight), tied ? std::optional(first) : std::nullopt,
                          !weight.requires_grad()});
    }
  }

  torch::Device device() const { return device_; }

  std::vector<Parameter> described() const {
    std::vector<Parameter> parameters;
    parameters.reserve(entries_.size());
    for (const Entry& entry : entries_) parameters.push_back(entry.parameter);
    return parameters;
  }

  // Those that have a master, a tied one under its first name.
  std::map<std::string, torch::Tensor> trained() const {
    std::map<std::string, torch::Tensor> weights;
    for (const Entry& entry : entries_) {
      if (entry.is_trained() && !weights.try_emplace(entry.parameter.name, entry.weight).second) {
        refuse(entry.parameter.name, "under a torch::optim optimizer, each expert needs a name of its own");
      }
    }
    return weights;
  }

  std::vector<HookedTensor> hooked() const {
    std::vector<HookedTensor> tensors;
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      if (entry.is_trained()) tensors.push_back({index, entry.parameter.name, entry.weight});
    }
    return tensors;
  }

  // Hands over the weights that were written or moved since the last time. They stay due after a refusal, and
  // after a capture, which runs nothing.
  void follow_weights(FP8Optimizer& optimizer, bool capturing) {
    std::vector<Parameter> written;
    for (Entry& entry : entries_) {
      require_same_kind(entry);
      void* data = entry.weight.data_ptr();
      if (entry.tied_to && data != entries_[*entry.tied_to].weight.data_ptr()) {
        refuse(entry.parameter.name, "it no longer shares memory with '" +
                                         entries_[*entry.tied_to].parameter.name + "'; make a new optimizer");
      }
      entry.due = entry.is_due();
      entry.parameter.weight.data = data;
      if (entry.due) written.push_back(entry.parameter);
    }
    if (written.empty()) return;
    optimizer.take_weights(written);
    for (Entry& entry : entries_) entry.due = entry.due && capturing;
    stamp_all();
  }

  // A graph has to set every gradient that it reads, and a replay then changes them unseen. So from the first
  // capture on, each step sets them all.
  void follow_gradients(FP8Optimizer& optimizer, bool capturing) {
    ever_captured_ = ever_captured_ || capturing;
    for (Entry& entry : entries_) {
      Parameter& parameter = entry.parameter;
      require_not_thawed(entry);
      if (!entry.is_trained()) continue;
      const torch::Tensor& grad = entry.weight.grad();
      const TensorView view = gradient_view(entry, grad);
      entry.measured_grad = grad;
      if (!ever_captured_ && same(view, parameter.grad)) continue;
      optimizer.set_grad(parameter.name, view, parameter.expert);
      parameter.grad = view;
    }
  }

  // Moves the parameter's gradient into the optimizer. It is gone after a refusal too, or else the next
  // backward pass would add to it.
  void give_gradient(FP8Optimizer& optimizer, std::size_t index, bool capturing) {
    Entry& entry = entries_[index];
    const torch::Tensor grad = std::exchange(entry.weight.mutable_grad(), {});
    // A released gradient overwrites its weight, and any gradient may lie where a moved weight was.
    if (entry.given == most_given_ || entry.is_due()) follow_weights(optimizer, capturing);
    give(optimizer, entry, gradient_view(entry, grad));
    if (optimizer.config().gradients != GradientMode::released) return;
    // Autograd then refuses a later part of this pass that still needs the old weight.
    entry.weight.unsafeGetTensorImpl()->bump_version();
    entry.stamp = TensorStamp(entry.weight);
  }

  // It counts even if it has reached no parameter, as it may have reached some on another rank.
  void end_pass(FP8Optimizer& optimizer, bool capturing) { even_out(optimizer, 1, capturing); }

  // Before a step. It needs one pass, and loss.backward() does not end its own.
  void end_passes(FP8Optimizer& optimizer, bool capturing) {
    even_out(optimizer, step_has_a_pass_ ? 0 : 1, capturing);
  }

  void forget_passes() {
    for (Entry& entry : entries_) entry.given = 0;
    most_given_ = 0;
    step_has_a_pass_ = false;
  }

  void release_gradients() {
    for (Entry& entry : entries_) entry.measured_grad.reset();
  }

  // Autograd then refuses a backward pass through weights that have changed since the forward one.
  void mark_written() {
    for (const Entry& entry : entries_) {
      if (entry.is_trained()) entry.weight.unsafeGetTensorImpl()->bump_version();
    }
    stamp_all();  // afterwards, as views of one buffer share a version
  }

  void drop_gradients() const {
    for (const Entry& entry : entries_) entry.weight.mutable_grad().reset();
  }

 private:
  struct Entry {
    Parameter parameter;
    torch::Tensor weight;
    std::vector<std::int64_t> sizes;  // TorchOptions::describe may give the parameter another shape
    torch::ScalarType type;
    TensorStamp stamp;
    std::optional<std::size_t> tied_to;  // an earlier one
    bool frozen_at_start;
    bool due = false;               // written, and not yet taken up
    torch::Tensor measured_grad{};  // kept alive until the step ends
    std::vector<std::string> other_names{};
    std::int64_t given = 0;  // gradients since the end of the last pass

    bool is_trained() const { return !tied_to && !parameter.frozen; }
    bool is_due() const {
      return due || weight.data_ptr() != parameter.weight.data || !stamp.matches(weight);
    }
  };

  [[noreturn]] static void refuse(const std::string& name, const std::string& reason) {
    throw ArgumentError("parameter '" + name + "': " + reason);
  }

  static void require_not_thawed(const Entry& entry) {
    if (!entry.frozen_at_start || !entry.weight.requires_grad()) return;
    refuse(entry.parameter.name,
           "it was frozen when the optimizer was made; make a new one and load the state");
  }

  // The optimizer wants as many gradients of each parameter, so those that autograd did not reach get empty
  // ones. A gradient that the loop has set by hand counts too.
  void even_out(FP8Optimizer& optimizer, std::int64_t fewest, bool capturing) {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      require_not_thawed(entry);
      if (entry.is_trained() && entry.weight.grad().defined()) give_gradient(optimizer, index, capturing);
    }
    most_given_ = std::max(most_given_, fewest);
    for (Entry& entry : entries_) {
      while (entry.is_trained() && entry.given < most_given_) give(optimizer, entry, {});
    }
    forget_passes();
    step_has_a_pass_ = true;
  }

  // Autograd has added up a tied weight's gradients, so its bucket need not wait for the other names.
  void give(FP8Optimizer& optimizer, Entry& entry, const TensorView& grad) {
    optimizer.take_grad(entry.parameter.name, grad, entry.parameter.expert);
    most_given_ = std::max(most_given_, ++entry.given);
    for (const std::string& name : entry.other_names) optimizer.take_grad(name, {}, entry.parameter.expert);
  }

  TensorView gradient_view(const Entry& entry, const torch::Tensor& grad) const {
    if (!grad.defined()) return {};
    const TensorView view = view_of(grad, entry.parameter.name, "gradient");
    if (grad.sizes() != entry.weight.sizes()) {
      refuse(entry.parameter.name, c10::str("its gradient has the shape ", grad.sizes()));
    }
    return view;
  }

  void stamp_all() {
    for (Entry& entry : entries_) {
      if (!entry.stamp.matches(entry.weight)) entry.stamp = TensorStamp(entry.weight);
    }
  }

  void require_same_kind(const Entry& entry) const {
    const torch::Tensor& weight = entry.weight;
    const c10::IntArrayRef sizes = entry.sizes;
    if (weight.scalar_type() != entry.type || weight.sizes() != sizes || weight.device() != device_) {
      refuse(entry.parameter.name, c10::str("its weight has moved from ", entry.type, sizes, " on ", device_,
                                            " to ", weight.scalar_type(), weight.sizes(), " on ",
                                            weight.device(), "; move it back, or make a new optimizer"));
    }
    view_of(weight, entry.parameter.name, "weight");
  }

  static bool same(const TensorView& a, const TensorView& b) {
    return a.data == b.data && a.dtype == b.dtype;
  }

  TensorView view_of(const torch::Tensor& tensor, const std::string& name, const char* part) const {
    if (tensor.layout() != torch::kStrided) refuse(name, c10::str("its ", part, " is sparse"));
    if (!tensor.is_contiguous()) refuse(name, c10::str("its ", part, " is not contiguous"));
    if (!tensor.is_cpu() && !tensor.is_cuda())
      refuse(name, c10::str("its ", part, " is on ", tensor.device()));
    if (tensor.device() != device_) {
      refuse(name,
             c10::str("its ", part, " is on ", tensor.device(), ", and the first parameter on ", device_));
    }
    switch (tensor.scalar_type()) {
      case torch::kFloat32: return {tensor.data_ptr(), DType::f32};
      case torch::kFloat16: return {tensor.data_ptr(), DType::f16};
      case torch::kBFloat16: return {tensor.data_ptr(), DType::bf16};
      default:
        refuse(name, c10::str("its ", part, " is ", tensor.scalar_type(), ", not Float, Half or BFloat16"));
    }
  }

  std::vector<Entry> entries_;
  torch::Device device_ = torch::kCPU;
  bool ever_captured_ = false;
  std::int64_t most_given_ = 0;
  bool step_has_a_pass_ = false;
};

}  // namespace fp8opt::detail
