// The step on CUDA beside the step on the CPU, for what the suites of every backend do not reach.
#include <gmock/gmock.h>

#include <cmath>

#include "fp8opt/rule.h"
#include "tests/checkpoint/scratch.h"
#include "tests/cuda/twins.h"
#include "tests/cuda/user_rules.h"
#include "tests/support/errors.h"
#include "tests/support/model.h"
#include "tests/support/scaled.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;
using Names = std::vector<std::string>;

constexpr StatePrecision kEveryState[] = {StatePrecision::fp32, StatePrecision::fp8, StatePrecision::lean,
                                          StatePrecision::minimal, StatePrecision::compact};

void expect_the_cpus_bits_after_steps(const std::vector<TensorSpec>& specs, const Config& config, int steps,
                                      const Names& slots = {"m", "v"}) {
  Twins twins(specs);
  FP8Optimizer on_cpu = twins.cpu.optimizer(config);
  FP8Optimizer on_gpu = twins.gpu.optimizer(config);
  for (int step = 1; step <= steps; ++step) {
    twins.write_gradients(step);
    on_cpu.step();
    on_gpu.step();
  }
  twins.expect_equal(on_cpu, on_gpu, slots);
}

// Whole chunks take the straight loops, and the rest takes the general one.
void expect_the_cpus_bits_in_straight_loops(Config config, const Names& slots) {
  std::vector<TensorSpec> specs;
  for (const DType weight : {DType::e4m3, DType::bf16, DType::f16, DType::f32}) {
    for (const DType grad : {DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2}) {
      for (const int size : {4096 + 512, 8192 + 1}) {
        specs.push_back({std::to_string(specs.size()), gaussian(size, specs.size(), 0.02), weight, grad});
      }
    }
  }
  config.optimizer.lr = 0.05;  // outgrows the weights' scales
  config.optimizer.weight_decay = 0.1;
  expect_the_cpus_bits_after_steps(specs, config, 3, slots);
}

TEST(CudaStep, TheStraightLoopsGiveTheReferenceBits) {
  for (const StatePrecision state : kEveryState) {
    SCOPED_TRACE(static_cast<int>(state));
    expect_the_cpus_bits_in_straight_loops({.state = state}, {"m", "v"});
  }
}

TEST(CudaStep, TheStraightLoopsOfLionAndSgdGiveTheReferenceBits) {
  const OptimizerConfig rules[] = {{{}, OptimizerType::lion},
                                   {{}, OptimizerType::sgd, true, 0.9, false},
                                   {{}, OptimizerType::sgd, true, 0.9, true}};
  for (const OptimizerConfig& rule : rules)
    expect_the_cpus_bits_in_straight_loops({.optimizer = rule}, {"m"});
}

// With so short a memory, no error is fed back.
TEST(CudaStep, TheMinimalStateWithASmallBeta1GivesTheReferenceBits) {
  expect_the_cpus_bits_in_straight_loops({.optimizer = {{.beta1 = 0.25}}, .state = StatePrecision::minimal},
                                         {"m", "v"});
}

// Sizes on both sides of a run, a block, a warp's share and a chunk.
TEST(CudaStep, EveryTailIsUpdatedAndNothingBeyondIt) {
  std::vector<TensorSpec> specs;
  for (const int edge : {16, 128, 512, 4096 + 16, 4096 + 128, 8192}) {
    for (const int size : {edge - 1, edge, edge + 1}) {
      specs.push_back({std::to_string(size), gaussian(size, size, 0.02), DType::e4m3, DType::bf16});
    }
  }
  for (const StatePrecision state : {StatePrecision::fp8, StatePrecision::compact}) {
    expect_the_cpus_bits_after_steps(specs, {.state = state}, 2);
  }
}

TEST(CudaStep, MisalignedArraysGiveTheReferenceBitsInTheCompactState) {
  std::vector<TensorSpec> specs;
  for (const DType weight : {DType::e4m3, DType::e5m2, DType::bf16, DType::f16, DType::f32}) {
    for (const DType grad : {DType::bf16, DType::f32, DType::e4m3}) {
      const int offset = 1 + static_cast<int>(specs.size()) % 3;
      specs.push_back(
          {std::to_string(specs.size()), gaussian(4096 + 5, specs.size(), 0.02), weight, grad, "", offset});
    }
  }
  expect_the_cpus_bits_after_steps(specs, {.state = StatePrecision::compact}, 2);
}

// Blocks whose gradients are zero, vanish or lie far apart take the slow roots and divisions, and the floors.
TEST(CudaStep, PackedMomentsHaveTheReferenceBitsOverTheWholeRangeOfGradients) {
  constexpr int kSize = 8192 + 300;
  Twins twins({{"bf16", gaussian(kSize, 1), DType::bf16, DType::f32},
               {"e4m3", gaussian(kSize, 2), DType::e4m3, DType::bf16},
               {"f32", gaussian(kSize, 3), DType::f32, DType::f32}});
  const Config config{.optimizer = {{.eps = 1e-30}}, .state = StatePrecision::compact};
  FP8Optimizer on_cpu = twins.cpu.optimizer(config);
  FP8Optimizer on_gpu = twins.gpu.optimizer(config);
  for (int step = 1; step <= 4; ++step) {
    Floats values = gaussian(kSize, step);
    for (int i = 0; i < kSize; ++i) {
      const int block = i / 128;
      const bool is_absent = block % 5 == 0 || (block + step) % 3 == 0;
      values[i] = is_absent ? 0 : std::ldexp(values[i], 50 - 3 * block - (i % 4 == 0 ? i % 41 : 0));
    }
    if (step == 3) values[200] = NAN;
    for (std::size_t tensor = 0; tensor < twins.gpu.size(); ++tensor) twins.write_gradient(tensor, values);
    on_cpu.step();
    on_gpu.step();
  }
  EXPECT_EQ(on_gpu.counts().skipped, 1);
  twins.expect_equal(on_cpu, on_gpu);
}

TEST(CudaStep, GradientsWithBlockScalesGiveTheReferenceBitsInTheCompactState) {
  const Shape shape{40, 290};
  for (const TensorFormat format : narrow_formats()) {
    SCOPED_TRACE(label(format));
    std::vector<std::vector<Bytes>> results;
    for (const Context& context : {Context{}, test_context()}) {
      const Model model({{.initial = gaussian(40 * 290, 1, 0.02), .weight = DType::bf16}}, context);
      const ScalingTensor grad = quantized(gaussian(40 * 290, 2), shape, format, {}, context);
      Parameter parameter = model.parameters()[0];
      parameter.shape = shape;
      parameter.grad = grad.view();
      FP8Optimizer optimizer({parameter}, {.state = StatePrecision::compact}, context);
      optimizer.step();
      optimizer.step();
      EXPECT_EQ(optimizer.counts().applied, 2);
      results.push_back(model.snapshot(optimizer, {"m", "v"}));
    }
    EXPECT_TRUE(results[1] == results[0]);
  }
}

// The state as it is stored. Reading it as floats would give each backend's own NaN.
std::string saved_bytes(FP8Optimizer& optimizer) {
  const Scratch scratch;
  optimizer.save(scratch / "run");
  return read_file(scratch / "run/fp8opt-000001-rank00000.safetensors");
}

// The decay of a few large weights overflows: AdamW's in the master, and Adam's in the moments.
TEST(CudaStep, BlocksThatOverflowHaveTheBytesOfTheCpu) {
  Floats initial = gaussian(8192 + 200, 1, 0.02);
  for (const int element : {5, 4000, 8192 + 199}) initial[element] = 6e4;
  const OptimizerConfig rules[] = {{{.lr = 1e-37, .weight_decay = 1e35}, OptimizerType::adamw},
                                   {{.lr = 1e-3, .weight_decay = 1e17}, OptimizerType::adam}};
  for (const OptimizerConfig& rule : rules) {
    Twins twins({{"bf16", initial, DType::bf16, DType::bf16},
                 {"f16", initial, DType::f16, DType::bf16},
                 {"e4m3", initial, DType::e4m3, DType::bf16}});
    const Config config{.optimizer = rule, .state = StatePrecision::compact};
    FP8Optimizer on_cpu = twins.cpu.optimizer(config);
    FP8Optimizer on_gpu = twins.gpu.optimizer(config);
    for (int step = 1; step <= 3; ++step) {
      twins.write_gradients(step);
      on_cpu.step();
      on_gpu.step();
      const std::string expected = saved_bytes(on_cpu);
      EXPECT_GT(expected.size(), 14 * initial.size());
      EXPECT_TRUE(saved_bytes(on_gpu) == expected) << step;
    }
    for (std::size_t i = 0; i < twins.gpu.size(); ++i) {
      const std::string& name = twins.gpu[i].parameter.name;
      EXPECT_TRUE(std::isnan(on_gpu.read_master(name)[4000])) << name;
      EXPECT_TRUE(std::isfinite(on_gpu.read_master(name)[2000])) << name;
      EXPECT_TRUE(twins.gpu[i].weight.codes() == twins.cpu[i].weight.codes()) << name;
    }
  }
}

TEST(CudaStep, NormsAgreeForTinyHugeAndZeroBlocksBesideOrdinaryOnes) {
  constexpr int kSize = 70000;
  Twins twins(
      {{"f32", Floats(kSize), DType::f32, DType::f32}, {"bf16", Floats(kSize), DType::f32, DType::bf16}});
  FP8Optimizer on_cpu = twins.cpu.optimizer(sgd(1));
  FP8Optimizer on_gpu = twins.gpu.optimizer(sgd(1));
  for (const auto& [usual, rare] :
       {std::pair{0, -140}, {-140, -130}, {-47, -50}, {0, 120}, {58, 62}, {0, -200}}) {
    Floats values = gaussian(kSize, 5);
    for (int i = 0; i < kSize; ++i) values[i] = std::ldexp(values[i], i / 128 % 37 == 5 ? rare : usual);
    twins.write_gradient(0, values);
    twins.write_gradient(1, values);
    for (FP8Optimizer* optimizer : {&on_cpu, &on_gpu}) {
      optimizer->measure();
      optimizer->skip();
    }
    EXPECT_GT(on_cpu.last_step().grad_norm, 0);
    EXPECT_EQ(on_gpu.last_step().grad_norm, on_cpu.last_step().grad_norm) << usual << ", " << rare;
  }
}

TEST(CudaCheckpoint, MovesBetweenBackendsInBothDirections) {
  const Scratch scratch;
  for (const StatePrecision state : kEveryState) {
    Twins twins(small_model());
    FP8Optimizer on_cpu = twins.cpu.optimizer({.state = state});
    FP8Optimizer on_gpu = twins.gpu.optimizer({.state = state});
    int step = 0;
    for (const auto& [ahead, behind] : {std::pair{&on_cpu, &on_gpu}, {&on_gpu, &on_cpu}}) {
      twins.write_gradients(++step);
      ahead->step();
      ahead->save(scratch / "run");
      behind->load(scratch / "run");
      twins.write_gradients(++step);
      on_cpu.step();
      on_gpu.step();
      twins.expect_equal(on_cpu, on_gpu);
    }
    EXPECT_EQ(on_gpu.counts().applied, 4);
  }
}

TEST(CudaRule, GivesTheReferenceBitsInEveryState) {
  const Hyperparameters settings{.lr = 0.01, .weight_decay = 0.01};
  for (const StatePrecision state : kEveryState) {
    Twins twins(small_model());
    const Config config{.state = state};
    FP8Optimizer on_cpu(twins.cpu.parameters(), config, make_rule(BusyRule{0.7F}, settings));
    FP8Optimizer on_gpu(twins.gpu.parameters(), config, busy_rule_with_gpu_code(0.7F, settings),
                        test_context());
    for (int step = 1; step <= 3; ++step) {
      twins.write_gradients(step);
      on_cpu.step();
      on_gpu.step();
    }
    twins.expect_equal(on_cpu, on_gpu, {"m", "v", "tiny"});
    EXPECT_EQ(std::fpclassify(on_gpu.read_slot("bias", "tiny")[0]), FP_SUBNORMAL);
  }
}

TEST(CudaRule, WithoutGpuCodeIsRefused) {
  const Model model(small_model());
  EXPECT_TRUE(
      throws_naming([&] { FP8Optimizer(model.parameters(), {}, make_rule(BusyRule{1}), test_context()); },
                    {"'busy'", "nvcc"}));
}

TEST(CudaStep, WrittenWeightsGiveTheMastersOfTheCpu) {
  for (const StatePrecision state : {StatePrecision::fp8, StatePrecision::lean, StatePrecision::compact}) {
    Twins twins({{"f16", gaussian(5001, 1, 1e-4), DType::f16}, {"bf16", gaussian(5001, 2), DType::bf16}});
    FP8Optimizer on_cpu = twins.cpu.optimizer({.state = state});
    FP8Optimizer on_gpu = twins.gpu.optimizer({.state = state});
    for (std::size_t tensor = 0; tensor < 2; ++tensor) {
      Floats values = twins.cpu[tensor].weight.read();
      for (std::size_t i = 1000; i < values.size(); i += 2) values[i] = static_cast<float>(i % 11) - 2;
      for (Model* model : {&twins.cpu, &twins.gpu}) (*model)[tensor].weight.write(values);
    }
    on_cpu.take_weights(twins.cpu.parameters());
    on_gpu.take_weights(twins.gpu.parameters());
    EXPECT_TRUE(twins.cpu.snapshot(on_cpu) == twins.gpu.snapshot(on_gpu));
  }
}

TEST(CudaStep, SetGradIsOrderedWithQueuedSteps) {
  Model model{{.initial = {0}}};
  FP8Optimizer optimizer = model.optimizer(sgd(1));
  const auto gradients = make_buffer(Floats{1, 10, 100});
  for (int i = 0; i < 3; ++i) {
    optimizer.set_grad("w", {gradients.data() + i, DType::f32});
    optimizer.step();
  }
  EXPECT_EQ(optimizer.read_master("w"), Floats{-111});
}

TEST(CudaStep, HostPointersAreRefusedByName) {
  const Model on_host({{.initial = {1}}}, Context{});
  EXPECT_TRUE(
      throws_naming([&] { FP8Optimizer(on_host.parameters(), {}, test_context()); }, {"'w'", "host memory"}));
  const Model model{{.initial = {1}}};
  FP8Optimizer optimizer = model.optimizer({});
  EXPECT_TRUE(
      throws_naming([&] { optimizer.set_grad("w", on_host.parameters()[0].grad); }, {"'w'", "host memory"}));
}

}  // namespace
}  // namespace fp8opt::test
