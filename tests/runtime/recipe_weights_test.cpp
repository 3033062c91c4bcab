// Working weights, their transposed copies and gradients under every scaling recipe. ScalingTensor, which
// tests/tensor/ checks against other implementations, says what each should hold.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "fp8opt/fp8opt.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/errors.h"
#include "tests/support/model.h"
#include "tests/support/scaled.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

constexpr TensorFormat kFloats{DType::f32};
constexpr TensorFormat kDelayed{DType::e4m3, Scaling::delayed};

Shape flipped(Shape shape) {
  std::swap(shape[shape.size() - 2], shape.back());
  return shape;
}

// One parameter named "w", with a transposed copy.
struct Layer {
  Layer(const Shape& dimensions, TensorFormat weight_format, TensorFormat grad_format = kFloats,
        const Context& where = test_context())
      : shape(dimensions),
        size(detail::element_count(shape, "shape")),
        format(weight_format),
        context(where),
        initial(quantized(gaussian(size, 1, 0.02), shape, kFloats, {}, context)),
        weight(shape, format.dtype, format.scaling, context),
        copy(flipped(shape), format.dtype, format.scaling, context),
        grad(shape, grad_format.dtype, grad_format.scaling, context) {}

  Parameter parameter() const {
    return {"w", shape, weight.view(), grad.view(), initial.view(), copy.view()};
  }
  FP8Optimizer optimizer(const Config& config) const { return {{parameter()}, config, context}; }

  void step(FP8Optimizer& optimizer, std::uint64_t seed) {
    write(grad, gaussian(size, 100 + seed));
    optimizer.step();
  }

  void expect_casts_of(const Floats& master) const {
    EXPECT_TRUE(stored(weight) == stored(quantized(master, shape, format)));
    EXPECT_TRUE(stored(copy) == stored(quantized(transposed(master, shape), flipped(shape), format)));
  }

  Shape shape;
  std::int64_t size;
  TensorFormat format;
  Context context;
  ScalingTensor initial;
  ScalingTensor weight;
  ScalingTensor copy;
  ScalingTensor grad;
};

Config adam(StatePrecision state = StatePrecision::fp8) {
  Config config;
  config.optimizer.lr = 0.03;  // enough to move the scales
  config.gradient_clipping = 1;
  config.state = state;
  config.delayed_scaling.history_length = 3;
  return config;
}

class RecipeWeights : public testing::TestWithParam<TensorFormat> {};

INSTANTIATE_TEST_SUITE_P(Each, RecipeWeights, testing::ValuesIn(narrow_formats()),
                         [](const auto& test) { return label(test.param); });

TEST_P(RecipeWeights, AreTheCastOfTheStoredMaster) {
  const int side = std::max(detail::block_of(GetParam().scaling).rows, 32);
  const std::vector<std::pair<Shape, StatePrecision>> cases{{{258, 130}, StatePrecision::fp8},
                                                            {{18, 640}, StatePrecision::lean},
                                                            {{258, 130}, StatePrecision::compact},
                                                            {{2, side, 2 * side}, StatePrecision::fp32},
                                                            {{2, 6}, StatePrecision::fp8}};
  for (const Context& context : every_context()) {
    for (const auto& [shape, state] : cases) {
      SCOPED_TRACE(shape[0]);
      Layer layer(shape, GetParam(), kFloats, context);
      FP8Optimizer optimizer = layer.optimizer(adam(state));
      layer.expect_casts_of(optimizer.read_master("w"));
      const Stored before = stored(layer.weight);
      layer.step(optimizer, 0);
      layer.step(optimizer, 1);
      layer.expect_casts_of(optimizer.read_master("w"));
      EXPECT_FALSE(stored(layer.weight) == before);
    }
  }
}

TEST_P(RecipeWeights, NeedNoTransposedCopy) {
  Layer layer({130, 384}, GetParam());
  Parameter parameter = layer.parameter();
  parameter.transposed = {};
  FP8Optimizer optimizer({parameter}, adam(), test_context());
  layer.step(optimizer, 0);
  EXPECT_TRUE(stored(layer.weight) == stored(quantized(optimizer.read_master("w"), layer.shape, GetParam())));
}

TEST_P(RecipeWeights, GiveTheFirstMasterThemselves) {
  Layer layer({20, 70}, GetParam());
  layer.weight.cast_from(layer.initial.view());
  const Floats values = layer.weight.read();
  Parameter parameter = layer.parameter();
  parameter.initial = {};
  EXPECT_EQ(FP8Optimizer({parameter}, adam(), test_context()).read_master("w"), values);
}

TEST_P(RecipeWeights, AreWrittenOnceIfFrozen) {
  const Layer layer({34, 70}, GetParam());
  Parameter parameter = layer.parameter();
  parameter.frozen = true;
  const FP8Optimizer optimizer({parameter}, adam(), test_context());
  EXPECT_TRUE(stored(layer.weight) == stored(quantized(layer.initial.read(), layer.shape, GetParam())));
  const Floats expected = transposed(layer.weight.read(), layer.shape);
  // Blocks along the other dimension round the values again: E2M1 by a tenth or so, FP8 only if tiny.
  const double tolerance = GetParam().scaling == Scaling::nvfp4_1x16 ? 0.15 : 1e-5;
  EXPECT_LT(displacement_error(Floats(layer.size), layer.copy.read(), expected), tolerance);
}

TEST_P(RecipeWeights, GradientsInTheSameFormatActAsTheirValues) {
  for (const Context& context : every_context()) {
    Layer scaled({40, 290}, {DType::e4m3}, GetParam(), context);
    Layer plain({40, 290}, {DType::e4m3});
    FP8Optimizer scaled_optimizer = scaled.optimizer(adam());
    FP8Optimizer plain_optimizer = plain.optimizer(adam());
    scaled.step(scaled_optimizer, 0);
    plain.grad.cast_from(scaled.grad.view());
    plain_optimizer.step();
    EXPECT_EQ(scaled_optimizer.last_step().grad_norm, plain_optimizer.last_step().grad_norm);
    EXPECT_EQ(scaled_optimizer.read_slot("w", "m"), plain_optimizer.read_slot("w", "m"));
    EXPECT_EQ(scaled_optimizer.read_master("w"), plain_optimizer.read_master("w"));
  }
}

TEST_P(RecipeWeights, AnOverflowInAGradientThatWeCastSkipsTheStep) {
  Layer layer({20, 70}, GetParam(), GetParam());
  FP8Optimizer optimizer = layer.optimizer(adam());
  const Stored before = stored(layer.weight);
  for (const float bad : {INFINITY, NAN}) {
    Floats values = gaussian(layer.size, 2);
    values.back() = bad;
    write(layer.grad, values);
    optimizer.step();
    EXPECT_TRUE(optimizer.last_step().skipped);
    EXPECT_TRUE(stored(layer.weight) == before);
  }
  optimizer.zero_grad();
  optimizer.step();
  EXPECT_FALSE(optimizer.last_step().skipped);
  EXPECT_EQ(optimizer.last_step().grad_norm, 0);
}

void expect_exact_resume(TensorFormat format, bool frozen = false,
                         StatePrecision state = StatePrecision::fp8) {
  const Scratch scratch;
  Layer straight({130, 70}, format);
  Layer resumed({130, 70}, format);
  const auto parameters = [&](const Layer& layer) {
    Parameter parameter = layer.parameter();
    parameter.frozen = frozen;
    return std::vector{parameter};
  };
  FP8Optimizer first(parameters(straight), adam(state), test_context());
  for (int step = 0; step < 4; ++step) straight.step(first, step);
  first.save(scratch / "saved");
  write(resumed.initial, Floats(resumed.size, 1));
  FP8Optimizer second(FromCheckpoint{scratch / "saved"}, parameters(resumed), adam(state), test_context());
  for (int step = 4; step < 8; ++step) {
    EXPECT_TRUE(stored(resumed.weight) == stored(straight.weight)) << step;
    EXPECT_TRUE(stored(resumed.copy) == stored(straight.copy)) << step;
    straight.step(first, step);
    resumed.step(second, step);
  }
}

TEST_P(RecipeWeights, ResumeExactly) { expect_exact_resume(GetParam()); }
TEST_P(RecipeWeights, ResumeExactlyIfFrozen) { expect_exact_resume(GetParam(), true); }
TEST_P(RecipeWeights, ResumeExactlyInTheCompactState) {
  expect_exact_resume(GetParam(), false, StatePrecision::compact);
}
TEST(RecipeWeights, DelayedScalesResumeExactly) { expect_exact_resume(kDelayed); }

TEST(RecipeWeights, DelayedScalesFollowTheMastersOfEarlierSteps) {
  Layer layer({2, 2}, kDelayed);
  write(layer.initial, {28, 0, 0, 0});
  Config config = sgd(1);
  config.delayed_scaling.history_length = 2;
  FP8Optimizer optimizer = layer.optimizer(config);
  Floats scales{1 / layer.weight.scale_inv()};
  for (const float grad : {14.0F, 7.0F, 0.0F, -21.0F}) {  // the amax becomes 14, 7, 7, 28
    write(layer.grad, {grad, 0, 0, 0});
    optimizer.step();
    scales.push_back(1 / layer.weight.scale_inv());
    EXPECT_EQ(layer.copy.scale_inv(), layer.weight.scale_inv());
  }
  EXPECT_EQ(scales, (Floats{16, 16, 32, 32, 64}));
  EXPECT_EQ(layer.weight.read()[0], 7);  // saturated
}

TEST(RecipeWeights, AWeightThatIsItsOwnMasterIsTransposedExactly) {
  for (const auto& [dtype, state] : {std::pair{DType::e4m3, StatePrecision::minimal},
                                     {DType::bf16, StatePrecision::lean},
                                     {DType::f16, StatePrecision::compact},
                                     {DType::f32, StatePrecision::fp8}}) {
    Layer layer({130, 70}, {dtype});
    FP8Optimizer optimizer = layer.optimizer(adam(state));
    for (int step = 0; step < 3; ++step) {
      layer.step(optimizer, step);
      EXPECT_EQ(layer.copy.read(), transposed(layer.weight.read(), layer.shape)) << detail::name_of(dtype);
    }
  }
}

TEST(RecipeWeights, TheMinimalStateRefusesWhatCannotBeAMaster) {
  for (const TensorFormat format :
       {TensorFormat{DType::e4m3, Scaling::mxfp8}, {DType::hif8, Scaling::tensor}}) {
    const Layer layer({64, 64}, format);
    EXPECT_TRUE(throws_naming([&] { layer.optimizer(adam(StatePrecision::minimal)); }, {"'w'", "minimal"}));
  }
}

TEST(RecipeWeights, ATransposedCopyInAnotherFormatIsRefused) {
  const Layer layer({4, 4}, {DType::e4m3, Scaling::mxfp8});
  const ScalingTensor other({4, 4}, DType::e4m3, Scaling::block_1x128, test_context());
  Parameter parameter = layer.parameter();
  parameter.transposed = other.view();
  EXPECT_TRUE(throws_naming([&] { FP8Optimizer({parameter}, adam(), test_context()); },
                            {"'w'", "block_1x128", "mxfp8"}));
}

}  // namespace
}  // namespace fp8opt::test
