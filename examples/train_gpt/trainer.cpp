#include "trainer.h"

#include <algorithm>
#include <random>
#include <utility>

#include "loop_state.h"

namespace gpt {
namespace {

constexpr float kTemperature = 0.7F;

// Every rank has its own share of each batch, and the optimizer averages their gradients.
fp8opt::Context context_for(const Ranks& ranks) {
  fp8opt::Context context;
  context.data_parallel = ranks.world();
  context.reduce_gradients = ranks.world() != nullptr;
  context.products = fp8opt::matrix_products(context);  // for Muon
  return context;
}

}  // namespace

Trainer::Trainer(std::string text, const Architecture& architecture, const fp8opt::Config& config,
                 std::uint64_t seed, const Ranks& ranks)
    : ranks_(ranks),
      context_(architecture.context),
      micro_batch_(config.batch.micro.value()),
      accumulation_steps_(config.batch.accumulation_steps.value()),
      corpus_(std::move(text), context_),
      position_{.seed = seed},
      model_(architecture, config.recipe, seed, ranks, config.gradients),
      optimizer_(model_.weights().parameters(), config, context_for(ranks)) {}

StepResult Trainer::step() {
  const std::int64_t tokens = micro_batch_ * accumulation_steps_ * context_;
  const float scale = optimizer_.loss_scale() / tokens;
  model_.flops().reset();
  optimizer_.zero_grad();

  // Only for held and released gradients.
  const auto take = [&](const fp8opt::Parameter& parameter) {
    optimizer_.take_grad(parameter.name, parameter.grad, parameter.expert);
  };
  double loss = 0;
  for (std::int64_t pass = 0; pass < accumulation_steps_; ++pass) {
    const std::int64_t offset = (pass * ranks_.size() + ranks_.rank()) * micro_batch_;
    const Batch batch = corpus_.training({position_.seed, position_.sequence + offset}, micro_batch_);
    Matrix& logits = model_.forward(batch.inputs);
    loss += cross_entropy(logits, batch.targets, scale);
    model_.backward(batch.inputs, logits, scale, take);
  }

  optimizer_.report_loss(static_cast<float>(loss / tokens));
  optimizer_.step();
  const fp8opt::StepReport report = optimizer_.last_step();
  // A batch that overflowed is tried again at a lower scale, so that every recipe learns from the same data.
  const bool overflowed = report.skipped && report.skip_reason != fp8opt::SkipReason::spike;
  if (!overflowed || !optimizer_.config().loss_scale.dynamic) position_.sequence += sequences_per_step();
  return {report, model_.flops().work(tokens)};
}

double Trainer::validation_loss(std::int64_t most_bytes) {
  const std::int64_t sequences =
      std::clamp<std::int64_t>(most_bytes / context_, 1, corpus_.validation_sequences());
  double loss = 0;
  for (std::int64_t start = 0; start < sequences; start += micro_batch_ * ranks_.size()) {
    // A rank with no sequences left still serves its experts to the others.
    const std::int64_t first = std::min(start + ranks_.rank() * micro_batch_, sequences);
    const Batch batch = corpus_.validation(first, std::min(micro_batch_, sequences - first));
    loss += cross_entropy(model_.forward(batch.inputs), batch.targets, 0);
  }
  return ranks_.sum(loss) / static_cast<double>(sequences * context_);
}

std::string Trainer::sample(std::int64_t bytes) {
  std::mt19937_64 random(position_.seed);
  std::vector<std::uint8_t> text = corpus_.validation(0, 1).inputs;
  for (std::int64_t i = 0; i < bytes; ++i) {
    float* logits = model_.forward(std::span(text).last(context_)).row(context_ - 1);
    for (std::int64_t byte = 0; byte < kVocabulary; ++byte) logits[byte] /= kTemperature;
    softmax(logits, kVocabulary);
    text.push_back(std::discrete_distribution<int>(logits, logits + kVocabulary)(random));
  }
  return {text.begin() + context_, text.end()};
}

void Trainer::save(const std::string& path, int keep_last) {
  optimizer_.save(
      path,
      {.user_data = encode(position_), .rank_data = save_layers(model_.layers()), .keep_last = keep_last});
}

void Trainer::resume(const std::string& path, bool keep_settings) {
  const fp8opt::LoadReport report = optimizer_.load(path, {.keep_settings = keep_settings});
  position_ = decode_position(report.user_data);
  load_layers(model_.layers(), report.rank_data, ranks_.rank());
}

}  // namespace gpt
