// Times TorchOptimizer and torch::optim::AdamW in alternation, on GPT-2 124M's shapes.
#include <fp8opt/torch.h>
#include <torch/torch.h>

#include <iostream>

#include "tools/bench/gpt2_shapes.h"
#include "tools/bench/paired_times.h"

namespace {

fp8opt::NamedTensors gpt2(torch::Dtype dtype) {
  fp8opt::NamedTensors tensors;
  for (const fp8opt::tools::Shape& shape : fp8opt::tools::gpt2_shapes()) {
    const torch::Tensor weight = (0.02 * torch::randn(shape)).to(dtype).requires_grad_();
    weight.mutable_grad() = (0.02 * torch::randn(shape)).to(dtype);
    tensors.insert(std::to_string(tensors.size()), weight);
  }
  return tensors;
}

// `whole` gives libtorch the same job as ours: clipping, and fp32 masters for narrower weights.
void compare(torch::Dtype dtype, bool whole) {
  fp8opt::Config config;
  config.optimizer.weight_decay = torch::optim::AdamWOptions().weight_decay();
  config.gradient_clipping = 1;
  fp8opt::TorchOptimizer ours(gpt2(dtype), config);

  const std::vector<torch::Tensor> weights = gpt2(dtype).values();
  const bool has_masters = whole && dtype != torch::kFloat32;
  const std::vector<torch::Tensor> masters = has_masters ? gpt2(torch::kFloat32).values() : weights;
  torch::optim::AdamW rival(masters);
  const auto theirs = [&] {
    const torch::NoGradGuard no_grad;
    for (std::size_t i = 0; has_masters && i < weights.size(); ++i)
      masters[i].grad().copy_(weights[i].grad());
    if (whole) torch::nn::utils::clip_grad_norm_(masters, config.gradient_clipping);
    rival.step();
    for (std::size_t i = 0; has_masters && i < weights.size(); ++i) weights[i].copy_(masters[i]);
  };
  const auto times = fp8opt::tools::time_in_pairs(theirs, [&] { ours.step(); });
  std::cout << dtype << " weights: " << (whole ? "libtorch's whole step " : "AdamW::step alone ")
            << times.first_ms << " ms, TorchOptimizer " << times.second_ms << " ms, ratio " << times.ratio
            << '\n';
}

}  // namespace

int main() {
  for (const torch::Dtype dtype : {torch::kFloat32, torch::kBFloat16}) {
    for (const bool whole : {true, false}) compare(dtype, whole);
  }
}
