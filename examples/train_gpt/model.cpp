#include "model.h"

#include <algorithm>
#include <cmath>

#include "attention.h"
#include "experts.h"
#include "fail.h"

namespace gpt {
namespace {

Architecture checked(const Architecture& architecture, const Ranks& ranks) {
  if (architecture.width % (2 * architecture.heads) != 0) {
    fail(
        "a width of {} does not divide into {} heads of an even size; make --width a multiple of twice "
        "--heads",
        architecture.width, architecture.heads);
  }
  if (architecture.experts == 0) return architecture;
  if (architecture.experts < kExpertsPerToken || architecture.experts % ranks.size() != 0) {
    fail("there are {} experts, but there must be at least {} and a multiple of the {} ranks",
         architecture.experts, kExpertsPerToken, ranks.size());
  }
  if (architecture.layers < 2)
    fail("experts are in every second layer, but there is only one layer; give --layers 2 or more");
  return architecture;
}

// Each block adds twice to the residual stream, which should not grow with the depth at first.
float output_gain(const Architecture& architecture) { return 1 / std::sqrt(2 * architecture.layers); }

std::string block_name(std::int64_t layer) { return "blocks." + std::to_string(layer); }

RmsNorm make_norm(Shared& shared, const std::string& name, std::int64_t width) {
  return RmsNorm(shared.weights.add_float(name, {width}, {.mean = 1}));
}

std::unique_ptr<FeedForward> make_feed_forward(Shared& shared, const std::string& name,
                                               const Architecture& architecture, bool has_experts) {
  const float gain = output_gain(architecture);
  if (!has_experts) return std::make_unique<Mlp>(shared, name, architecture.width, gain);
  return std::make_unique<MixtureOfExperts>(shared, name, architecture.width, architecture.experts,
                                            architecture.context, gain);
}

}  // namespace

class Block {
 public:
  Block(Shared& shared, const std::string& name, const Architecture& architecture, bool has_experts)
      : attention_norm_(make_norm(shared, name + ".attention_norm", architecture.width)),
        qkv_(shared, name + ".attention.qkv", architecture.width, 3 * architecture.width),
        attention_(architecture.width, architecture.heads, architecture.context),
        out_(shared, name + ".attention.out", architecture.width, architecture.width,
             output_gain(architecture)),
        mlp_norm_(make_norm(shared, name + ".mlp_norm", architecture.width)),
        mlp_(make_feed_forward(shared, name + ".mlp", architecture, has_experts)) {}

  void forward(Matrix& x) {
    add(out_.forward(attention_.forward(qkv_.forward(attention_norm_.forward(x)))), x);
    add(mlp_->forward(mlp_norm_.forward(x)), x);
  }

  void backward(Matrix& dx, float scale) {
    add(mlp_norm_.backward(mlp_->backward(dx, scale)), dx);
    add(attention_norm_.backward(qkv_.backward(attention_.backward(out_.backward(dx)))), dx);
  }

  double auxiliary_loss() const { return mlp_->auxiliary_loss(); }

 private:
  RmsNorm attention_norm_;
  Projection qkv_;
  Attention attention_;
  Projection out_;
  RmsNorm mlp_norm_;
  std::unique_ptr<FeedForward> mlp_;
};

fp8opt::ModelShape Architecture::shape() const {
  return {.layers = layers,
          .hidden = width,
          .heads = heads,
          .vocabulary = kVocabulary,
          .moe_layers = experts > 0 ? layers / 2 : 0,
          .experts_per_token = kExpertsPerToken,
          .expert_ffn = 2 * width,
          .experts = experts};
}

Model::Model(const Architecture& architecture, const fp8opt::Recipe& recipe, std::uint64_t seed,
             const Ranks& ranks, fp8opt::GradientMode gradients)
    : architecture_(checked(architecture, ranks)),
      shared_{recipe, seed, ranks, Weights(recipe, architecture.layers, seed, gradients),
              fp8opt::LayerWorkspace()},
      embedding_(shared_.weights.add_float("embedding", {kVocabulary, architecture.width}, {.deviation = 1})),
      final_norm_(make_norm(shared_, "final_norm", architecture.width)),
      head_(shared_, "lm_head", architecture.width, kVocabulary) {
  for (std::int64_t layer = 0; layer < architecture.layers; ++layer) {
    blocks_.push_back(
        std::make_unique<Block>(shared_, block_name(layer), architecture, architecture.has_experts(layer)));
  }
}

Model::~Model() = default;

Matrix& Model::forward(std::span<const std::uint8_t> tokens) {
  const std::int64_t width = architecture_.width;
  stream_.resize(std::ssize(tokens), width);
  for (std::int64_t i = 0; i < stream_.rows(); ++i) {
    std::copy_n(embedding_.values + tokens[i] * width, width, stream_.row(i));
  }
  for (const auto& block : blocks_) block->forward(stream_);
  count_attention(stream_.rows(), 2);
  return head_.forward(final_norm_.forward(stream_));
}

void Model::backward(std::span<const std::uint8_t> tokens, const Matrix& dlogits, float scale,
                     const GradientTaker& take) {
  const std::int64_t width = architecture_.width;
  stream_ = final_norm_.backward(head_.backward(dlogits));
  shared_.weights.hand_over("lm_head", take);
  shared_.weights.hand_over("final_norm", take);
  for (std::int64_t layer = architecture_.layers - 1; layer >= 0; --layer) {
    blocks_[layer]->backward(stream_, scale);
    shared_.weights.hand_over(block_name(layer), take);
  }
  count_attention(stream_.rows(), 4);
  for (std::int64_t i = 0; i < stream_.rows(); ++i) {
    add_scaled(1, stream_.row(i), embedding_.grad + tokens[i] * width, width);
  }
  shared_.weights.hand_over("embedding", take);
}

double Model::auxiliary_loss() const {
  double loss = 0;
  for (const auto& block : blocks_) loss += block->auxiliary_loss();
  return loss;
}

// The linear layers count themselves.
void Model::count_attention(std::int64_t tokens, int products) const {
  for (std::int64_t i = 0; i < products * architecture_.layers; ++i) {
    flops().add_product(tokens, architecture_.context, architecture_.width);
  }
}

}  // namespace gpt
