#pragma once

#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "fp8opt/optimizer.h"
#include "tensor/device.h"

namespace fp8opt::test {

// Steps of one length along a momentum, which needs whole tensors. It computes on the host, for any backend.
class HostMomentum final : public Optimizer {
 public:
  explicit HostMomentum(bool one_at_a_time, const Hyperparameters& hyperparameters = {})
      : Optimizer(hyperparameters), one_at_a_time_(one_at_a_time) {}

  std::string name() const override { return "host_momentum"; }
  std::vector<std::string> slots() const override { return {"m"}; }
  bool takes_one_tensor_at_a_time() const override { return one_at_a_time_; }
  SlotKind kind_of_slot(const std::string& /*slot*/) const override { return SlotKind::fine; }
  std::string save_state() const override { return own_state; }
  void load_state(const std::string& bytes) override { own_state = bytes; }

  void step(const std::vector<OptimizerTensor>& tensors, const Context& context) override {
    const std::shared_ptr<detail::Device> device = detail::make_device(context);
    for (const OptimizerTensor& tensor : tensors) {
      if (!tensor.has_grad) continue;
      const std::size_t bytes = tensor.size * sizeof(float);
      const auto read = [&](const float* values) {
        std::vector<float> copy(tensor.size);
        device->download(copy.data(), values, bytes);
        return copy;
      };
      std::vector<float> master = read(tensor.master);
      std::vector<float> m = read(tensor.slots[0]);
      const std::vector<float> grad = read(tensor.grad);
      for (std::int64_t i = 0; i < tensor.size; ++i) m[i] = 0.5F * m[i] + grad[i];
      const double factor =
          tensor.hyperparameters.lr / std::sqrt(std::inner_product(m.begin(), m.end(), m.begin(), 0.0));
      for (std::int64_t i = 0; i < tensor.size; ++i) master[i] -= static_cast<float>(factor * m[i]);
      device->upload(tensor.master, master.data(), bytes);
      device->upload(tensor.slots[0], m.data(), bytes);
    }
  }

  std::string own_state;

 private:
  bool one_at_a_time_;
};

}  // namespace fp8opt::test
