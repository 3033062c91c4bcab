// The layers' state, bookkeeping and refusals.
#include <gtest/gtest.h>

#include <cmath>

#include "tests/layers/support/harness.h"
#include "tests/support/backend.h"
#include "tests/support/errors.h"
#include "tests/support/forked.h"

namespace fp8opt::test {
namespace {

void expect_refusal(const std::function<void()>& call, const std::string& message) {
  EXPECT_TRUE(throws_naming(call, {message}));
}

class Layers : public testing::Test {
 protected:
  Linear make_layer(const Recipe& recipe, std::int64_t in = 32, std::int64_t out = 32) {
    return {workspace_, {"up", in, out, recipe}};
  }

  // With a weight of the identity, y shows how x was rounded.
  static Inputs showing(const Dense& x) { return {x, identity(x.cols), {1, x.cols}, x}; }

  LayerWorkspace workspace_{test_context()};
};

TEST_F(Layers, DelayedScalesComeFromEarlierBackwardPasses) {
  CPU_ONLY();
  Recipe recipe = recipe_case("delayed");
  recipe.fp8_amax_history_len = 2;
  recipe.fp8_margin = 1;
  Linear layer = make_layer(recipe);
  Dense x = scaled(random_matrix(16, 32, 0), 1.0 / 32);
  x.at(0, 0) = 1;

  // The amax of each pass's input, and the one that its scale was made for. The first scale is 1.
  const std::pair<double, float> passes[] = {{3, 224}, {100, 3}, {5, 100}, {7, 100}, {7, 7}};
  for (const auto& [amax, remembered] : passes) {
    const Dense input = rounded(scaled(x, amax), {DType::f32});
    const Dense expected = rounded(input, recipe.activation_format(), 224, remembered);
    EXPECT_LT(relative_error(run(layer, showing(input)).y, expected), 1e-6) << amax;
  }
}

TEST_F(Layers, RunInAForkedChild) {
  CPU_ONLY();
  LayerWorkspace workspace({.threads = 2});
  Linear layer(workspace, {"up", 320, 320, recipe_case("mxfp8")});
  const Inputs inputs = random_inputs(320, 320, 320);
  const Outputs in_parent = run(layer, inputs);
  EXPECT_TRUE(passes_in_a_child([&] { expect_near(run(layer, inputs), in_parent, 1e-6); }));
}

TEST_F(Layers, AForwardPassLeavesTheStateAlone) {
  CPU_ONLY();
  Linear layer = make_layer(recipe_case("delayed"));
  const std::string before = layer.save_state();
  const DeviceMatrix x(random_matrix(32, 32, 0)), y({32, 32});
  layer.forward(32, x.view(), {x.view()}, y.view());
  EXPECT_EQ(layer.save_state(), before);
  run(layer, random_inputs(4, 32, 32));
  EXPECT_NE(layer.save_state(), before);
}

TEST_F(Layers, Fp4GradientsAreRoundedWithoutBias) {
  CPU_ONLY();
  constexpr int kPasses = 100;
  Linear layer = make_layer(recipe_case("nvfp4"));
  const Inputs inputs = showing(random_matrix(16, 32, 0));
  Dense sum(16, 32);
  for (int pass = 0; pass < kPasses; ++pass) sum = plus(sum, run(layer, inputs).dx);
  // Noise falls with the root of the passes. What is left is the clipping under block scales that round down.
  const double nearest = relative_error(rounded(inputs.dy, {DType::e2m1, Scaling::nvfp4_1x16}), inputs.dy);
  EXPECT_LT(relative_error(scaled(sum, 1.0 / kPasses), inputs.dy), nearest / 3);
}

TEST_F(Layers, Fp4WeightGradientsPadTheTokensForTheHadamardTransform) {
  CPU_ONLY();
  Inputs inputs = random_inputs(32, 32, 32);
  const Inputs ragged{rows_of(inputs.x, 0, 21), inputs.weight, inputs.bias, rows_of(inputs.dy, 0, 21)};
  std::fill(inputs.x.values.begin() + 21 * 32, inputs.x.values.end(), 0);
  std::fill(inputs.dy.values.begin() + 21 * 32, inputs.dy.values.end(), 0);
  Linear first = make_layer(recipe_case("nvfp4"));
  Linear second = make_layer(recipe_case("nvfp4"));
  EXPECT_EQ(run(first, ragged).dweight.values, run(second, inputs).dweight.values);
}

TEST_F(Layers, AKeptLayerComputesInTheRecipesWideType) {
  Linear kept(workspace_, {"up", 32, 32, recipe_case("nvfp4"), false});
  Linear bf16 = make_layer(recipe_case("bf16"));
  const Inputs inputs = random_inputs(7, 32, 32);
  expect_near(run(kept, inputs), run(bf16, inputs), 0);
}

TEST_F(Layers, Fp16OperandsOverflowToInfinity) {
  Linear layer = make_layer(recipe_case("fp16"));
  EXPECT_FALSE(std::isfinite(run(layer, showing({4, 32, 65520})).dx.at(0, 0)));
}

TEST_F(Layers, OperandsLargerThanABandAddUp) {
  CPU_ONLY();
  const auto whole_numbers = [](std::int64_t rows, std::int64_t cols) {
    Dense matrix(rows, cols);
    for (std::size_t i = 0; i < matrix.values.size(); ++i) matrix.values[i] = static_cast<int>(i % 13) - 5;
    return matrix;
  };
  // bf16 and fp32 hold these numbers and their sums exactly.
  for (const auto& [tokens, out] : {std::pair(2100, 2), std::pair(2, 2100)}) {
    const Inputs in{
        whole_numbers(tokens, 1024), whole_numbers(out, 1024), {1, out}, whole_numbers(tokens, out)};
    Linear layer = make_layer(recipe_case("bf16"), 1024, out);
    const Outputs actual = run(layer, in);
    EXPECT_TRUE(actual.y.values == product(in.x, in.weight).values);
    EXPECT_TRUE(actual.dx.values == product(in.dy, transpose(in.weight)).values);
    EXPECT_TRUE(actual.dweight.values == product(transpose(in.dy), transpose(in.x)).values);
  }
}

TEST_F(Layers, ThreadsDoNotChangeTheBits) {
  CPU_ONLY();
  const Inputs inputs = random_inputs(300, 272, 272);
  const auto run_on = [&](int threads) {
    Linear layer(LayerWorkspace({.threads = threads}), {"up", 272, 272, recipe_case("current")});
    return run(layer, inputs);
  };
  expect_near(run_on(5), run_on(1), 0);
}

TEST_F(Layers, CountTheirProductsAndReuseTheirMemory) {
  Linear layer = make_layer(recipe_case("bf16"), 32, 64);
  run(layer, random_inputs(10, 32, 64));
  EXPECT_EQ(workspace_.flops().tracked(), 3);
  EXPECT_EQ(workspace_.flops().work(10).flops, 3 * 2 * 10 * 32 * 64);

  const std::int64_t bytes = workspace_.bytes();
  EXPECT_GT(bytes, 0);
  Linear other = make_layer(recipe_case("bf16"), 32, 64);
  run(other, random_inputs(10, 32, 64));
  EXPECT_EQ(workspace_.bytes(), bytes);
}

TEST_F(Layers, RefuseBadOptions) {
  expect_refusal([&] { make_layer({}, 0, 32); }, "layer 'up': in_features is 0");
  expect_refusal([&] { make_layer({}, 32, std::int64_t{1} << 31); }, "out_features is 2147483648");
  expect_refusal([&] { Linear(workspace_, {"up", 32, 32, {}, true, 0, {Split::row}}); }, "ranks is null");
  expect_refusal(
      [&] {
        Linear(workspace_, {"up", 32, 32, {}, true, 0, {Split::none, nullptr, true}});
      },
      "needs a column or a row split");
  expect_refusal([&] { Linear(LayerWorkspace(), {"up", 31, 32, recipe_case("nvfp4")}); }, "multiples of 2");
  expect_refusal([&] { GroupedLinear(workspace_, {"up", 32, 32}, 0); }, "groups is 0");
  EXPECT_THROW(make_layer({.fp16 = true, .bf16 = true}), ConfigError);
}

TEST_F(Layers, RefuseBadArguments) {
  Linear layer = make_layer({});
  const DeviceMatrix x({32, 32, 1}), y({32, 32, 2});
  const LinearWeights weights{x.view()};
  expect_refusal([&] { layer.forward(-1, x.view(), weights, y.view()); }, "tokens is -1");
  expect_refusal([&] { layer.forward(4, {}, weights, y.view()); }, "x is null, but there are 4 tokens");
  expect_refusal([&] { layer.forward(4, x.view(), {}, y.view()); }, "the weight is null");
  expect_refusal([&] { layer.forward(4, y.view(), weights, y.view()); }, "y overlaps");
  expect_refusal(
      [&] {
        layer.forward(4, x.view(), weights, {y.view().data, DType::e4m3});
      },
      "y must be f32, f16 or bf16 without scales, but is e4m3");
  expect_refusal([&] { layer.backward(4, x.view(), weights, y.view(), y.view(), {}); }, "dx overlaps");
  EXPECT_EQ(y.read().values, Dense(32, 32, 2).values);
}

TEST_F(Layers, RefuseBadGroupsBeforeComputingAny) {
  GroupedLinear layer(workspace_, {"experts", 32, 32}, 2);
  const DeviceMatrix x({32, 32, 1}), y({32, 32, 2});
  const auto forward = [&](const TokenGroups& tokens, const std::vector<LinearWeights>& weights) {
    return [=, &layer, &x, &y] { layer.forward(tokens, x.view(), weights, y.view()); };
  };
  const LinearWeights good{x.view()};
  expect_refusal(forward({{4}}, {good, good}), "has 2 groups, but TokenGroups::counts has 1 entries");
  expect_refusal(forward({{4, -1}}, {good, good}), "group 1 has -1 tokens");
  expect_refusal(forward({{4, 4}, 0}, {good, good}), "alignment is 0");
  expect_refusal(forward({{4, 4}}, {good}), "weights has 1 entries");
  expect_refusal(forward({{4, 4}}, {good, {}}), "layer 'experts[1]': the weight is null");
  expect_refusal([&] { layer.group(2); }, "no group 2");
  EXPECT_EQ(y.read().values, Dense(32, 32, 2).values);
}

TEST_F(Layers, RefuseAStateThatIsNotTheirs) {
  CPU_ONLY();
  Linear layer = make_layer(recipe_case("delayed"));
  run(layer, random_inputs(4, 32, 32));
  const std::string state = layer.save_state();
  const std::string damaged =
      state.substr(0, state.size() / 2).append(state.size() - state.size() / 2, '\xFF');
  for (const std::string& bytes : {std::string(), state + "x", "?" + state.substr(1), damaged}) {
    EXPECT_THROW(layer.load_state(bytes), CheckpointError);
    EXPECT_EQ(layer.save_state(), state);
  }
}

}  // namespace
}  // namespace fp8opt::test
