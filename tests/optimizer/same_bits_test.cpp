#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <functional>

#include "optimizer/state_layout.h"
#include "tensor/cpu/processor.h"
#include "tests/optimizer/reference_step.h"
#include "tests/support/model.h"
#include "tests/support/reference_codec.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

constexpr std::array kFormats{DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2};
constexpr int kSteps = 4;

// Magnitudes over many binades, with single zeros and a block of them, to reach subnormal codes and floors.
Floats wide_values(std::int64_t size, std::uint64_t seed, double deviation) {
  Floats values = gaussian(size, seed, deviation);
  const Floats shrink = uniform(size, seed + 1000);
  for (std::int64_t i = 0; i < size; ++i) {
    if (i % 7 == 0) values[i] = std::ldexp(values[i], static_cast<int>(-36 * shrink[i]));
    if (i % 61 == 60 || i / 128 == 3) values[i] = 0;
  }
  return values;
}

// Every pair of weight and gradient formats, at odd sizes and addresses; one tensor spans several tasks.
std::vector<TensorSpec> mixed_specs() {
  std::vector<TensorSpec> specs;
  const auto add = [&](std::int64_t size, DType weight, DType grad) {
    const int index = static_cast<int>(specs.size());
    specs.push_back(
        {"t" + std::to_string(index), wide_values(size, index, 0.02), weight, grad, "", index % 3});
  };
  for (const DType weight : kFormats) {
    for (const DType grad : kFormats) add(4096 + 37 * std::ssize(specs), weight, grad);
    add(1 + 9 * std::ssize(specs), weight, weight);
  }
  add(70001, DType::e4m3, DType::bf16);
  return specs;
}

Config mixed_config(StatePrecision state) {
  Config config;
  config.state = state;
  config.seed = 7;
  config.optimizer.lr = 0.03;  // large enough to move the weights' scales
  config.optimizer.weight_decay = 0.1;
  config.loss_scale.initial = 48;
  config.gradient_clipping = 12;
  return config;
}

void write_gradients(Model& model, int step) {
  for (std::size_t i = 0; i < model.size(); ++i) {
    model[i].grad.write(wide_values(model[i].parameter.shape[0], 100 * step + i, step), 0.03F);
  }
}

testing::AssertionResult same_bits(const Floats& actual, const Floats& expected) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (std::bit_cast<std::uint32_t>(actual.at(i)) != std::bit_cast<std::uint32_t>(expected[i])) {
      return testing::AssertionFailure() << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

std::vector<Context> cpu_variants() {
  std::vector<Context> contexts;
  for (const int threads : {1, 2, 5}) contexts.push_back({.threads = threads});
  for (const InstructionSet set :
       {InstructionSet::portable, InstructionSet::avx2, InstructionSet::avx512, InstructionSet::neon}) {
    if (detail::is_available(set)) contexts.push_back({.threads = 1, .instruction_set = set});
  }
  return contexts;
}

// Optimizers in several contexts, fed the same gradient bytes.
class Lockstep {
 public:
  Lockstep(const Config& config, std::vector<std::string> slots,
           std::vector<TensorSpec> specs = mixed_specs())
      : specs_(std::move(specs)), slots_(std::move(slots)) {
    std::vector<Context> contexts = cpu_variants();
    if (test_context().backend != Backend::cpu) contexts = {Context{}, test_context()};
    for (const Context& context : contexts) {
      models_.emplace_back(specs_, context).make_slices_of_matrices();
      optimizers_.push_back(models_.back().optimizer(config));
    }
  }

  void step_and_compare(int step) {
    write_gradients(models_[0], step);
    step_all();
  }

  void step_and_compare(const std::function<void(TestTensor&)>& write_gradient) {
    for (std::size_t i = 0; i < specs_.size(); ++i) write_gradient(models_[0][i]);
    step_all();
  }

  void step_all() {
    for (std::size_t run = 0; run < models_.size(); ++run) {
      for (std::size_t i = 0; run > 0 && i < specs_.size(); ++i)
        models_[run][i].grad.copy_from(models_[0][i].grad);
      optimizers_[run].step();
      EXPECT_FALSE(optimizers_[run].last_step().skipped);
      EXPECT_EQ(optimizers_[run].last_step().grad_norm, optimizers_[0].last_step().grad_norm)
          << "context " << run;
    }
  }

  Floats first_weights() { return models_[0][0].weight.read(); }

  void compare_state() {
    const auto expected = models_[0].snapshot(optimizers_[0], slots_);
    for (std::size_t run = 1; run < models_.size(); ++run) {
      EXPECT_TRUE(models_[run].snapshot(optimizers_[run], slots_) == expected) << "context " << run;
      for (std::size_t i = 0; i < specs_.size(); ++i) EXPECT_TRUE(models_[run][i].weight.guards_intact());
    }
  }

 private:
  std::vector<TensorSpec> specs_;
  std::vector<std::string> slots_;
  std::deque<Model> models_;
  std::vector<FP8Optimizer> optimizers_;
};

class SameBits : public testing::TestWithParam<StatePrecision> {};

void compare_with_reference(const Config& config) {
  const std::vector<TensorSpec> specs = mixed_specs();
  Model model(specs);
  model.make_slices_of_matrices();
  FP8Optimizer optimizer = model.optimizer(config);
  std::vector<ReferenceTensor> references;
  references.reserve(specs.size());
  for (const TensorSpec& spec : specs) references.emplace_back(spec.name, spec.initial, spec.weight, config);

  int clipped_steps = 0;
  for (int step = 1; step <= kSteps; ++step) {
    write_gradients(model, step);
    optimizer.step();
    std::vector<Floats> gradients;
    gradients.reserve(specs.size());
    for (std::size_t i = 0; i < specs.size(); ++i) gradients.push_back(model[i].grad.read());
    const double norm = reference_norm(gradients) / 48;
    ASSERT_DOUBLE_EQ(optimizer.last_step().grad_norm, norm);
    const double clip_factor = std::min(1.0, config.gradient_clipping / (norm + 1e-6));
    clipped_steps += clip_factor < 1 ? 1 : 0;

    for (std::size_t i = 0; i < specs.size(); ++i) {
      const std::string& name = specs[i].name;
      SCOPED_TRACE(name + " at step " + std::to_string(step));
      references[i].update(gradients[i], static_cast<float>(clip_factor / 48));
      ASSERT_TRUE(same_bits(optimizer.read_slot(name, "m"), references[i].m));
      ASSERT_TRUE(same_bits(optimizer.read_slot(name, "v"), references[i].v));
      ASSERT_TRUE(same_bits(optimizer.read_master(name), references[i].master));
      ASSERT_TRUE(same_bits(model[i].weight.read(), references[i].weight));
      ASSERT_TRUE(model[i].weight.guards_intact());
    }
  }
  EXPECT_GT(clipped_steps, 0);
  EXPECT_LT(clipped_steps, kSteps);
}

TEST_P(SameBits, AsAPlainScalarReference) { compare_with_reference(mixed_config(GetParam())); }

TEST(SameBitsWhenCompact, AsTheReferenceUnderOtherSettings) {
  Config config = mixed_config(StatePrecision::compact);
  config.optimizer.type = OptimizerType::adam;
  config.optimizer.beta1 = 0.99;
  config.optimizer.eps = 1e-3;
  compare_with_reference(config);
}

// The decay of a few large weights overflows: AdamW's in the master, and Adam's in the moments.
TEST(SameBitsWhenCompact, AfterAnOverflow) {
  CPU_ONLY();  // a GPU reads a master as another NaN, so tests/cuda compares the stored bytes
  std::vector<TensorSpec> specs;
  for (const DType weight : {DType::bf16, DType::f16, DType::e4m3}) {
    Floats initial = gaussian(8192 + 77, 1, 0.02);
    for (const int index : {300, 5000, 8200}) initial[index] = 6e4;
    specs.push_back({"t" + std::to_string(specs.size()), initial, weight, DType::bf16});
  }
  for (const OptimizerType type : {OptimizerType::adamw, OptimizerType::adam}) {
    const Hyperparameters settings{.lr = type == OptimizerType::adam ? 1e-3 : 1e-37,
                                   .weight_decay = type == OptimizerType::adam ? 1e17 : 1e35};
    Lockstep runs({.optimizer = {settings, type}, .state = StatePrecision::compact}, {"m", "v"}, specs);
    for (int step = 1; step <= 2; ++step) {
      runs.step_and_compare([&](TestTensor& tensor) { tensor.grad.write(gaussian(8192 + 77, step)); });
    }
    runs.compare_state();
    EXPECT_TRUE(std::isnan(runs.first_weights()[300]));
    EXPECT_TRUE(std::isfinite(runs.first_weights()[600]));
  }
}

// Every tie of an integer master and its neighbours, in blocks from as large as the tensor's largest to far
// below E4M3's range.
TEST(SameBitsWhenCompact, EveryIntegerBecomesItsNearestWeight) {
  Floats initial;
  for (int shift = 0; shift <= 20; ++shift) {
    for (int count = 0; count < 32768; count += count < 1024 ? 1 : 32) {
      for (const int near : {-1, 0, 1}) {
        if (initial.size() % 128 == 0) initial.push_back(std::ldexp(32767.0F, -shift));
        initial.push_back(
            std::ldexp(static_cast<float>(count % 3 == 0 ? -count - near : count + near), -shift));
      }
    }
    initial.resize(detail::round_up(std::ssize(initial), 128));
  }
  for (const Context& context : cpu_variants()) {
    Model model({{.initial = initial, .weight = DType::e4m3}}, context);
    FP8Optimizer optimizer = model.optimizer({.optimizer = {{.lr = 0}}, .state = StatePrecision::compact});
    optimizer.step();
    ASSERT_EQ(model[0].weight.scale_inv(), 128);
    const Bytes codes = model[0].weight.codes();
    for (std::size_t i = 0; i < initial.size(); ++i)
      ASSERT_EQ(codes[i], nearest_code(DType::e4m3, initial[i] / 128)) << i;
  }
}

TEST_P(SameBits, ForAnyThreadsInstructionSetOrBackend) {
  Lockstep runs(mixed_config(GetParam()), {"m", "v"});
  for (int step = 1; step <= kSteps; ++step) runs.step_and_compare(step);
  runs.compare_state();
}

INSTANTIATE_TEST_SUITE_P(, SameBits,
                         testing::Values(StatePrecision::fp32, StatePrecision::fp8, StatePrecision::lean,
                                         StatePrecision::minimal, StatePrecision::compact),
                         [](const auto& test) { return std::string(detail::name_of(test.param)); });

// Each tile has magnitudes of its own, from fp32's subnormals up, so that fused kernels meet every scale and
// every reason to stand back.
Floats extreme_values(std::int64_t size, std::uint64_t seed, int largest_exponent) {
  Floats values = wide_values(size, seed, 1);
  const Floats exponents = uniform(size, seed + 2000);
  for (std::int64_t i = 0; i < size; ++i) {
    const float position = exponents[i / 512] * 0.9F + exponents[i / 128] * 0.1F;
    values[i] =
        std::ldexp(values[i], largest_exponent - static_cast<int>(position * (150.0F + largest_exponent)));
  }
  return values;
}

TEST_P(SameBits, OverTheWholeRangeOfFloats) {
  std::vector<TensorSpec> specs;
  for (const int exponent : {-140, -110, -84, -60, 0, 60, 99, 110}) {
    specs.push_back(
        {"t" + std::to_string(exponent), extreme_values(8192, specs.size(), exponent), DType::e4m3});
  }
  for (const double lr : {0.0, 1e-30, 1e-3}) {
    for (const OptimizerType type : {OptimizerType::adamw, OptimizerType::lion}) {
      Config config;
      config.state = GetParam();
      config.optimizer = {{.lr = lr, .beta1 = lr == 0 ? 1e-9 : 0.9}, type};
      Lockstep runs(config, {"m"}, specs);
      for (int step = 1; step <= 2; ++step) {
        runs.step_and_compare(
            [&](TestTensor& tensor) { tensor.grad.write(extreme_values(8192, 50 + step, 50)); });
      }
      runs.compare_state();
    }
  }
}

TEST(SameBitsForRules, OnAnyThreadsInstructionSetOrBackend) {
  const Hyperparameters common{.lr = 0.03, .weight_decay = 0.1};
  const std::vector<std::pair<OptimizerConfig, std::vector<std::string>>> cases{
      {{common, OptimizerType::adam}, {"m", "v"}},
      {{common, OptimizerType::sgd}, {}},
      {{common, OptimizerType::sgd, true, 0.9, true}, {"m"}},
      {{common, OptimizerType::lion}, {"m"}},
      {{common, OptimizerType::adagrad}, {"v"}}};
  for (const auto& [settings, slots] : cases) {
    for (const StatePrecision state :
         {StatePrecision::fp8, StatePrecision::minimal, StatePrecision::compact}) {
      Config config = mixed_config(state);
      config.optimizer = settings;
      Lockstep runs(config, slots);
      for (int step = 1; step <= 2; ++step) runs.step_and_compare(step);
      runs.compare_state();
    }
  }
}

std::vector<Bytes> after_a_step(const std::string& name, std::uint64_t seed) {
  Model model{{.name = name, .initial = gaussian(8192, 1), .weight = DType::bf16}};
  Config config;
  config.seed = seed;
  FP8Optimizer optimizer = model.optimizer(config);
  model[0].grad.write(gaussian(8192, 2));
  optimizer.step();
  return model.snapshot(optimizer, {"m"});
}

TEST(RoundingNoise, DependsOnTheSeedAndTheName) {
  EXPECT_EQ(after_a_step("a", 0), after_a_step("a", 0));
  EXPECT_NE(after_a_step("a", 0), after_a_step("a", 1));
  EXPECT_NE(after_a_step("a", 0), after_a_step("b", 0));
}

#ifdef __x86_64__
TEST(FlushToZero, InTheCallerChangesNothingAndIsRestored) {
  Model model{{.initial = Floats(300, 0)}};
  model[0].grad.write(Floats(300, 0x1p-140F));
  const unsigned saved = _mm_getcsr();
  const unsigned fast_math = saved | 0x8040;
  _mm_setcsr(fast_math);
  FP8Optimizer optimizer = model.optimizer(sgd(0.5));
  optimizer.step();
  const Floats master = optimizer.read_master("w");
  const unsigned after = _mm_getcsr();
  _mm_setcsr(saved);
  EXPECT_EQ(after & ~0x3FU, fast_math & ~0x3FU);
  EXPECT_EQ(master, Floats(300, -0x1p-141F));
}
#endif

}  // namespace
}  // namespace fp8opt::test
