// A torch::optim optimizer over the library's masters.
#pragma once

#include <c10/util/Type.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "fp8opt/detail/torch/records.h"
#include "fp8opt/detail/torch/tensors.h"
#include "fp8opt/optimizer.h"

namespace fp8opt::detail {

class WrappedTorchOptimizer final : public Optimizer {
 public:
  using Factory = std::function<std::shared_ptr<torch::optim::Optimizer>(const NamedTensors& masters)>;

  // The library asks for the rate before the masters exist, so they start as shapes without memory. They are
  // sorted by name, because libtorch matches saved state by position.
  static std::shared_ptr<Optimizer> make(const std::map<std::string, torch::Tensor>& weights,
                                         const Factory& factory, std::string name) {
    NamedTensors masters;
    for (const auto& [key, weight] : weights) {
      const torch::Tensor zero = torch::zeros({}, weight.options().dtype(torch::kFloat32));
      masters.insert(key, zero.expand(weight.sizes()).detach().requires_grad_());
    }
    std::shared_ptr<torch::optim::Optimizer> inner = factory(masters);
    if (inner == nullptr || inner->param_groups().empty()) {
      throw ArgumentError("TorchOptions::optimizer made no optimizer, or one without parameters");
    }
    Hyperparameters hyperparameters;
    hyperparameters.lr = inner->param_groups()[0].options().get_lr();
    const torch::optim::Optimizer& made = *inner;
    if (name.empty()) name = c10::demangle(typeid(made).name());
    return std::make_shared<WrappedTorchOptimizer>(std::move(name), hyperparameters, std::move(masters),
                                                   std::move(inner));
  }

  WrappedTorchOptimizer(std::string name, const Hyperparameters& hyperparameters, NamedTensors masters,
                        std::shared_ptr<torch::optim::Optimizer> inner)
      : Optimizer(hyperparameters),
        name_(std::move(name)),
        masters_(std::move(masters)),
        inner_(std::move(inner)),
        first_lr_(hyperparameters.lr) {}

  std::string name() const override { return name_; }

  void attach(const std::vector<OptimizerTensor>& tensors, const Context& /*context*/) override {
    keep_only(tensors);
    grads_.clear();
    for (const OptimizerTensor& tensor : tensors) {
      if (!tensor.group.empty()) {
        throw ArgumentError(
            "parameter '" + tensor.name + "' is in the group '" + tensor.group +
            "', which has no optimizer of its own; give a torch::optim optimizer its own groups instead");
      }
      const torch::Tensor& master = masters_[tensor.name];
      master.set_data(torch::from_blob(tensor.master, tensor.shape, master.options()));
      grads_.push_back(torch::from_blob(tensor.grad, tensor.shape, master.options()));
    }
  }

  // Our schedule and set_lr multiply the optimizer's own rates, which libtorch's schedulers may set.
  void step(const std::vector<OptimizerTensor>& tensors, const Context& /*context*/) override {
    if (tensors.empty()) return;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      masters_[tensors[i].name].mutable_grad() = tensors[i].has_grad ? grads_[i] : torch::Tensor();
    }
    const double lr = tensors[0].hyperparameters.lr;
    std::vector<double> own_rates;
    for (auto& group : inner_->param_groups()) {
      own_rates.push_back(group.options().get_lr());
      group.options().set_lr(first_lr_ == 0 ? own_rates.back() + lr : own_rates.back() * (lr / first_lr_));
    }
    inner_->step();
    for (std::size_t i = 0; i < own_rates.size(); ++i)
      inner_->param_groups()[i].options().set_lr(own_rates[i]);
  }

  std::string save_state() const override {
    torch::serialize::OutputArchive archive;
    inner_->save(archive);
    std::ostringstream bytes;
    archive.save_to(bytes);
    return join_records(
        {layout_, {reinterpret_cast<const char*>(&first_lr_), sizeof first_lr_}, bytes.str()});
  }

  void load_state(const std::string& bytes) override {
    const std::vector<std::string> records = split_records(bytes);
    if (records.size() != 3 || records[0] != layout_ || records[1].size() != sizeof first_lr_) {
      throw CheckpointError("the saved " + name() +
                            " has other parameters or groups; load with optimizer_state = false");
    }
    auto before = std::exchange(inner_->state(), {});
    try {
      torch::serialize::InputArchive archive;
      archive.load_from(records[2].data(), records[2].size(), masters_.front()->device());
      inner_->load(archive);
    } catch (const c10::Error& error) {
      inner_->state() = std::move(before);
      throw CheckpointError(c10::str("libtorch refuses the saved ", name(), ": ", error.msg()));
    }
    std::memcpy(&first_lr_, records[1].data(), sizeof first_lr_);
  }

 private:
  // The other masters belong to groups with optimizers of their own, and never get memory.
  void keep_only(const std::vector<OptimizerTensor>& tensors) {
    std::map<const c10::TensorImpl*, std::string> unclaimed;
    for (const auto& master : masters_) unclaimed[master->unsafeGetTensorImpl()] = master.key();
    std::set<std::string> wanted;
    for (const OptimizerTensor& tensor : tensors) wanted.insert(tensor.name);

    layout_.clear();
    for (auto& group : inner_->param_groups()) {
      std::vector<torch::Tensor> kept;
      for (const torch::Tensor& tensor : group.params()) {
        const auto claimed = unclaimed.extract(tensor.unsafeGetTensorImpl());
        if (!claimed)
          throw ArgumentError("TorchOptions::optimizer must optimize each master once, and nothing else");
        if (wanted.erase(claimed.mapped()) == 0) {
          inner_->state().erase(tensor.unsafeGetTensorImpl());
          continue;
        }
        kept.push_back(tensor);
        layout_ += claimed.mapped() + sizes_text(tensor);
      }
      group.params() = std::move(kept);
      layout_ += '\n';
    }
    if (!wanted.empty())
      throw ArgumentError("TorchOptions::optimizer leaves out parameter '" + *wanted.begin() + "'");
  }

  std::string name_;
  NamedTensors masters_;
  std::vector<torch::Tensor> grads_;
  std::shared_ptr<torch::optim::Optimizer> inner_;
  double first_lr_;     // the library's rate at which the optimizer's own rates hold
  std::string layout_;  // the names and shapes in each group
};

}  // namespace fp8opt::detail
