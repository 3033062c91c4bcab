#include <gmock/gmock.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numeric>
#include <random>
#include <set>

#include "tests/examples/tiny_run.h"

namespace gpt::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr const char* kDefaultRecipe = "fp16_with_fp8_current_scaling_mixed";

// Nothing is rounded, and no optimizer is needed to set the weights.
class Fp32Model {
 public:
  explicit Fp32Model(std::int64_t experts)
      : architecture_{.layers = 2, .width = 16, .heads = 2, .context = 6, .experts = experts},
        model_(architecture_, {}, 1, {}),
        batch_(Corpus(tiny_text(), architecture_.context).training({}, 2)) {
    for (const fp8opt::Parameter& parameter : parameters()) {
      if (parameter.initial.empty()) continue;
      std::ranges::copy(floats(parameter, parameter.initial), floats(parameter, parameter.weight).begin());
    }
  }

  static std::span<float> floats(const fp8opt::Parameter& parameter, const fp8opt::TensorView& view) {
    const auto& shape = parameter.shape;
    return {static_cast<float*>(view.data),
            std::accumulate(shape.begin(), shape.end(), 1UL, std::multiplies())};
  }

  double loss(bool with_gradients = false) {
    Matrix& logits = model_.forward(batch_.inputs);
    const double loss = cross_entropy(logits, batch_.targets, 1) + model_.auxiliary_loss();
    if (with_gradients) model_.backward(batch_.inputs, logits, 1);
    return loss;
  }

  // The central difference of the loss along a direction.
  double slope(std::span<float> weights, const std::vector<float>& direction, float step) {
    const std::vector<float> start(weights.begin(), weights.end());
    const auto loss_at = [&](float distance) {
      for (std::size_t i = 0; i < start.size(); ++i) weights[i] = start[i] + distance * direction[i];
      return loss();
    };
    const double rise = loss_at(step) - loss_at(-step);
    std::ranges::copy(start, weights.begin());
    return rise / (2 * step);
  }

  const std::vector<fp8opt::Parameter>& parameters() const { return model_.weights().parameters(); }
  const Architecture& architecture() const { return architecture_; }
  Model& model() { return model_; }

 private:
  Architecture architecture_;
  Model model_;
  Batch batch_;
};

std::vector<float> normalized(std::vector<float> values) {
  const float norm = std::sqrt(dot(values.data(), values.data(), std::ssize(values)));
  for (float& value : values) value /= norm;
  return values;
}

class GptModel : public testing::TestWithParam<int> {};

// The gradient's own direction checks its length, and random ones what it might have left out.
TEST_P(GptModel, GradientsMatchFiniteDifferences) {
  Fp32Model fp32(GetParam());
  fp32.loss(true);
  std::mt19937 random(0);
  for (const fp8opt::Parameter& parameter : fp32.parameters()) {
    const std::span<float> grad = Fp32Model::floats(parameter, parameter.grad);
    const double norm = std::sqrt(dot(grad.data(), grad.data(), std::ssize(grad)));
    ASSERT_GT(norm, 0) << parameter.name;
    std::vector<float> direction(grad.begin(), grad.end());
    for (int trial = 0; trial < 4; ++trial) {
      direction = normalized(direction);
      const double slope = fp32.slope(Fp32Model::floats(parameter, parameter.weight), direction, 4e-3F);
      EXPECT_NEAR(dot(grad.data(), direction.data(), std::ssize(grad)), slope, 2e-3 * norm) << parameter.name;
      std::ranges::generate(direction, [&] { return std::normal_distribution<float>()(random); });
    }
  }
}

TEST_P(GptModel, CountsTheFlopsOfTheFormula) {
  Fp32Model fp32(GetParam());
  fp32.loss(true);
  EXPECT_EQ(fp32.model().flops().work(12).flops,
            fp8opt::step_flops(fp32.architecture().shape(), 2, 6).total());
}

TEST_P(GptModel, SeesOnlyEarlierBytesOfItsOwnSequence) {
  Fp32Model fp32(GetParam());
  std::vector<std::uint8_t> tokens(12, 'a');
  const Matrix before = fp32.model().forward(tokens);
  tokens[3] = 'b';
  const Matrix& after = fp32.model().forward(tokens);
  for (int token = 0; token < 12; ++token) {
    const bool changed = std::abs(after.row(token)[0] - before.row(token)[0]) > 1e-5;
    EXPECT_EQ(changed, token >= 3 && token < 6) << token;
  }
}

INSTANTIATE_TEST_SUITE_P(Experts, GptModel, testing::Values(0, 3));

TEST(GptText, AnEpochVisitsEachTrainingSequenceOnceAndNoOther) {
  std::string text(201, 0);
  std::iota(text.begin(), text.end(), 0);
  Corpus corpus(text, 2);
  const Batch first = corpus.training({7, 0}, 90);
  const Batch second = corpus.training({7, 90}, 90);
  for (const Batch& epoch : {first, second}) {
    const std::set<int> bytes(epoch.inputs.begin(), epoch.inputs.end());
    EXPECT_EQ(bytes.size(), 180);
    EXPECT_EQ(*bytes.rbegin(), 179);
    EXPECT_TRUE(std::ranges::equal(epoch.inputs, epoch.targets, [](int a, int b) { return a + 1 == b; }));
  }
  EXPECT_NE(first.inputs, second.inputs);
  EXPECT_EQ(corpus.training({7, 0}, 90).inputs, first.inputs);
  EXPECT_EQ(corpus.validation_sequences(), 10);
  EXPECT_THAT(corpus.validation(9, 1).targets, testing::ElementsAre(199, 200));
}

TEST(GptText, TooLittleOfItIsAnError) {
  EXPECT_THAT([] { Corpus("short", 64); }, ThrowsMessage<std::runtime_error>(HasSubstr("has 5 bytes")));
}

TEST(GptTraining, Fp16GradientsOverflowAtFirstAndThenStop) {
  Trainer trainer = make_trainer(tiny_options(kDefaultRecipe));
  const fp8opt::StepReport first = trainer.step().report;
  EXPECT_EQ(first.skip_reason, fp8opt::SkipReason::overflow);
  train_to(trainer, 2);
  EXPECT_EQ(trainer.optimizer().counts().applied, 2);
  EXPECT_LT(trainer.optimizer().loss_scale(), first.loss_scale);
}

TEST(GptTraining, EveryRecipeLearnsAndComputesSomethingElse) {
  std::set<double> losses;
  for (const fp8opt::Recipe& recipe : fp8opt::Recipe::built_in()) {
    Trainer trainer = make_trainer(tiny_options(recipe.name, 5));
    const double loss = train_to(trainer, 12);
    // The text has 17 different bytes, so this takes more than learning which.
    EXPECT_LT(loss, std::log(17)) << recipe.name;
    EXPECT_EQ(trainer.model().weights().low_precision_matrices() > 0, recipe.low_precision()) << recipe.name;
    losses.insert(loss);
  }
  EXPECT_EQ(losses.size(), 13);
}

TEST(GptTraining, AccumulationLeavesTheGradientAsItWas) {
  const auto first_norm = [](int passes) {
    Options options = tiny_options("bf16_mixed");
    options.overrides["gradient_accumulation_steps"] = passes;
    return make_trainer(options).step().report.grad_norm;
  };
  EXPECT_NEAR(first_norm(4) / first_norm(1), 1, 1e-3);
}

TEST(GptTraining, TheSeedDecidesTheResultAndThreadsDoNot) {
  const int default_threads = omp_get_max_threads();
  const auto loss_with = [](int threads, std::uint64_t seed) {
    omp_set_num_threads(threads);
    Options options = tiny_options("bf16_with_nvfp4_mixed", 2, 2);
    options.seed = seed;
    Trainer trainer = make_trainer(options);
    return train_to(trainer, 2);
  };
  EXPECT_EQ(loss_with(3, 5), loss_with(1, 5));
  EXPECT_NE(loss_with(1, 6), loss_with(1, 5));
  omp_set_num_threads(default_threads);
}

TEST(GptTraining, ResumesExactly) {
  const std::string path = testing::TempDir() + "train_gpt_test_" + std::to_string(getpid());
  for (const char* recipe : {kDefaultRecipe, "fp16_with_fp8_delayed_scaling_mixed", "bf16_with_mxfp8_mixed",
                             "bf16_with_nvfp4_mixed"}) {
    Options options = tiny_options(recipe, 3, 2);
    Trainer whole = make_trainer(options);
    train_to(whole, 3);
    whole.save(path);
    Trainer resumed = make_trainer(options);
    resumed.resume(path);
    EXPECT_EQ(train_to(resumed, 6), train_to(whole, 6)) << recipe;
    std::filesystem::remove_all(path);
  }
}

// In one backward pass, so that the sums have the same order. A bf16 recipe never overflows.
TEST(GptTraining, HeldAndReleasedGradientsGiveTheLossOfBorrowedOnes) {
  const auto loss_with = [](const char* gradients) {
    Options options = tiny_options("bf16_with_fp8_current_scaling_mixed", 4, 2);
    options.overrides.insert({{"fp8opt.gradients", gradients},
                              {"fp8opt.held_dtype", "f32"},
                              {"fp8opt.tensor_clipping", 0},
                              {"gradient_clipping", 0},
                              {"gradient_accumulation_steps", 1}});
    Trainer trainer = make_trainer(options);
    return train_to(trainer, 6);
  };
  const double expected = loss_with("borrowed");
  EXPECT_EQ(loss_with("held"), expected);
  EXPECT_EQ(loss_with("released"), expected);
}

TEST(GptTraining, ReportsTheLossOfItsBatch) {
  for (const char* gradients : {"borrowed", "held", "released"}) {
    Options options = tiny_options("bf16_mixed");
    options.overrides["fp8opt.gradients"] = gradients;
    const fp8opt::Config config = resolve_config(options, 1);
    Model model(options.architecture, config.recipe, 0, {}, config.gradients);
    const fp8opt::FP8Optimizer writes_the_weights(model.weights().parameters(), config);
    const Batch batch = Corpus(tiny_text(), 8).training({}, 8);
    const double expected = cross_entropy(model.forward(batch.inputs), batch.targets, 0) / 64;
    EXPECT_NEAR(make_trainer(options).step().report.loss.value_or(0), expected, 1e-4) << gradients;
  }
}

TEST(GptTraining, TakenGradientsNeedRoomForOneBlockAndStillLearn) {
  constexpr std::int64_t kBlock = 2 * 12 * 32 * 32 + 4 * 2 * 32;  // fp16 matrices and fp32 norms
  constexpr std::int64_t kEnds = (4 + 2) * kVocabulary * 32 + 4 * 32;
  for (const std::string gradients : {"borrowed", "held", "released"}) {
    Options options = tiny_options(kDefaultRecipe, 5);
    options.overrides.insert({{"fp8opt.gradients", gradients}, {"fp8opt.held_dtype", "e4m3"}});
    options.steps = 24;
    Trainer trainer = make_trainer(options);
    EXPECT_EQ(trainer.model().weights().gradient_bytes(), kEnds + (gradients == "borrowed" ? 5 : 1) * kBlock);
    EXPECT_LT(train_to(trainer, options.steps), std::log(17)) << gradients;
  }
}

}  // namespace
}  // namespace gpt::test
