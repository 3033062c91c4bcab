// A GPT over bytes: pre-norm blocks with rotary attention and squared-ReLU feed-forward layers, no biases.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "modules.h"

namespace gpt {

inline constexpr std::int64_t kVocabulary = 256;

struct Architecture {
  std::int64_t layers = 6;  // some recipes keep two at each end in 16 bits
  std::int64_t width = 96;
  std::int64_t heads = 3;
  std::int64_t context = 64;
  std::int64_t experts = 0;  // above 0, every second block is a mixture of so many

  bool has_experts(std::int64_t layer) const { return experts > 0 && layer % 2 == 1; }
  // For fp8opt::step_flops.
  fp8opt::ModelShape shape() const;
};

class Block;

class Model {
 public:
  Model(const Architecture& architecture, const fp8opt::Recipe& recipe, std::uint64_t seed,
        const Ranks& ranks, fp8opt::GradientMode gradients = fp8opt::GradientMode::borrowed);
  ~Model();

  // Takes whole sequences, and returns logits that the caller may overwrite.
  Matrix& forward(std::span<const std::uint8_t> tokens);
  // Adds to borrowed gradients, and gives others to `take` after each block, which then no longer needs its
  // weights. `scale` is what the loss of each token was multiplied by.
  void backward(std::span<const std::uint8_t> tokens, const Matrix& dlogits, float scale,
                const GradientTaker& take = {});
  // The routers' term of the loss, summed over the tokens of the last forward pass.
  double auxiliary_loss() const;

  const Weights& weights() const { return shared_.weights; }
  const std::map<std::string, fp8opt::Linear*>& layers() const { return shared_.layers; }
  fp8opt::FlopCounter& flops() const { return shared_.workspace.flops(); }

 private:
  void count_attention(std::int64_t tokens, int products) const;

  Architecture architecture_;
  Shared shared_;
  FloatWeight embedding_;
  std::vector<std::unique_ptr<Block>> blocks_;
  RmsNorm final_norm_;
  Projection head_;
  Matrix stream_;  // the residual stream, and then its gradient
};

}  // namespace gpt
