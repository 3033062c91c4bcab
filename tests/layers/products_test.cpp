// What the layers compute under each recipe.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "fp8opt/fp8opt.h"
#include "fp8opt/scaling_tensor.h"
#include "tests/layers/support/harness.h"
#include "tests/support/backend.h"

namespace fp8opt::test {
namespace {

constexpr double kFloatError = 1e-5;

// Ragged for blocks of 128, and for every multiple that tokens are padded to.
constexpr std::int64_t kTokens = 37;
constexpr std::int64_t kIn = 160;
constexpr std::int64_t kOut = 64;

bool all_finite(const Dense& matrix) {
  return std::ranges::all_of(matrix.values, [](double value) { return std::isfinite(value); });
}

// The largest relative error of rounding a normal number. HiFloat8 has two or three bits where most lie.
double unit_roundoff(DType dtype) {
  return std::ldexp(0.5, dtype == DType::hif8 ? -2 : -detail::format_of(dtype).mantissa_bits);
}

// The narrow accumulator truncates each product, and both the carried and the new sum of each instruction,
// which takes 16 products or more. Each loses less than the last place of the largest term, and that term is
// about as large as the result. The signs are random, so the losses add in squares.
double narrow_accumulator_bound(std::int64_t depth) {
  const std::int64_t truncations = depth + 2 * detail::ceil_div(depth, 16);
  return std::sqrt(truncations) * std::ldexp(1.0, 1 - kNarrowAccumulatorBits);
}

class Products : public RecipeTest {
 protected:
  // After one pass over the same data, a delayed scale is the current one.
  Linear make_layer(const Inputs& inputs) {
    Linear layer(workspace_, options(inputs.x.cols, inputs.dy.cols));
    if (is_delayed()) run(layer, inputs);
    return layer;
  }

  static float hif8_target(float target) { return recipe().fp8 == Fp8Format::hif8 ? target : 0; }
  static Dense as_input(const Dense& x) { return rounded(x, recipe().activation_format(), hif8_target(15)); }
  static Dense as_weight(const Dense& w) { return rounded(w, recipe().weight_format(), hif8_target(15)); }
  static Dense as_gradient(const Dense& dy) {
    return rounded(dy, recipe().gradient_format(), hif8_target(224));
  }

  // Stochastic rounding cannot be foretold, so a twin layer shows it, by multiplying with the identity.
  Dense revealed_by_rows(const Dense& dy) {
    Linear twin(workspace_, options(dy.cols, dy.cols));
    return run(twin, {dy, identity(dy.cols), {1, dy.cols}, dy}).dx;
  }
  Dense revealed_by_columns(const Dense& dy) {
    const Dense x = rows_of(hadamard(identity(128)), 0, dy.rows);  // its columns transform to the identity
    Linear twin(workspace_, options(128, dy.cols));
    const Dense columns = run(twin, {x, {dy.cols, 128}, {1, dy.cols}, dy}).dweight;
    return cols_of(columns, 0, dy.rows);
  }

  Outputs from_decoded_operands(const Inputs& in) {
    Outputs out = exact_outputs(in);
    const Dense x_columns = transpose(in.x);
    const Dense dy_columns = transpose(in.dy);
    out.y = plus(product(as_input(in.x), as_weight(in.weight)), in.bias);
    out.dx =
        product(recipe().fp4 ? revealed_by_rows(in.dy) : as_gradient(in.dy), as_weight(transpose(in.weight)));
    if (recipe().fp4) {
      out.dweight = product(revealed_by_columns(in.dy), as_input(hadamard(x_columns)));
    } else if (recipe().fp8_wgrad) {
      out.dweight = product(as_gradient(dy_columns), as_input(x_columns));
    } else {
      out.dweight = product(rounded(dy_columns, {recipe().dtype()}), rounded(x_columns, {recipe().dtype()}));
    }
    return out;
  }

  // The GPUs with that accumulator are those that have FP8 products but no MXFP8 ones.
  double sum_bound(std::int64_t depth) const {
    const bool is_fp8 = detail::format_of(recipe().activation_format().dtype).bits == 8;
    return is_fp8 && !has_products(recipe_case("mxfp8")) ? narrow_accumulator_bound(depth) : kFloatError;
  }

  void check_against_decoded_operands(std::int64_t tokens, std::int64_t in, std::int64_t out) {
    SCOPED_TRACE(testing::Message() << tokens << " tokens, " << in << " to " << out);
    const Inputs inputs = random_inputs(recipe().fp4 ? detail::round_up(tokens, 16) : tokens, in, out);
    Linear layer = make_layer(inputs);
    const Outputs actual = run(layer, inputs);
    const Outputs expected = from_decoded_operands(inputs);
    EXPECT_TRUE(is_near(actual.y, expected.y, sum_bound(in)));
    EXPECT_TRUE(is_near(actual.dx, expected.dx, sum_bound(out)));
    EXPECT_TRUE(
        is_near(actual.dweight, expected.dweight, recipe().fp8_wgrad ? sum_bound(tokens) : kFloatError));
    EXPECT_TRUE(is_near(actual.dbias, expected.dbias, kFloatError));
  }
};

TEST_P(Products, MatchFloat64ProductsOfTheDecodedOperands) {
  check_against_decoded_operands(kTokens, kIn, kOut);
  check_against_decoded_operands(recipe().fp4 ? 128 : 160, 32, 160);
}

TEST_P(Products, TakeAnySizeOnTheCpu) {
  CPU_ONLY();
  const int pair = recipe().fp4 ? 1 : 0;  // FP4 packs two values in a byte
  check_against_decoded_operands(5, 1 + pair, 1 + pair);
  check_against_decoded_operands(19, 131 + pair, 23 + pair);
}

// Operands' errors are independent, so those of a product add in squares. Typical roundings are some 0.4 of
// the largest, and the lower bound shows that the recipe is in use at all.
TEST_P(Products, DifferFromExactOnesByTheFormatsRounding) {
  Inputs inputs = random_inputs(kTokens, kIn, kOut);
  inputs.bias = {1, kOut};
  Linear layer = make_layer(inputs);
  const Outputs actual = run(layer, inputs);
  const Outputs expected = exact_outputs(inputs);

  const auto check = [](const Dense& result, const Dense& truth, DType left, DType right) {
    const double bound = std::hypot(unit_roundoff(left), unit_roundoff(right));
    EXPECT_TRUE(is_near(result, truth, std::max(bound, kFloatError)));
    EXPECT_GT(relative_error(result, truth), bound / 8);
  };
  const DType forward = recipe().activation_format().dtype;
  const DType backward = recipe().gradient_format().dtype;
  const DType wide = recipe().dtype();
  check(actual.y, expected.y, forward, forward);
  check(actual.dx, expected.dx, backward, forward);
  check(actual.dweight, expected.dweight, recipe().fp8_wgrad ? backward : wide,
        recipe().fp8_wgrad ? forward : wide);
}

TEST_P(Products, RoundSixteenBitResultsOnceAndAccumulate) {
  const DType dtype = recipe().fp16 ? DType::f16 : DType::bf16;
  Inputs inputs = random_inputs(64, 32, 32);
  for (Dense* matrix : {&inputs.x, &inputs.bias, &inputs.dy}) *matrix = rounded(*matrix, {dtype});
  Linear wide_layer = make_layer(inputs);
  const Outputs wide = run(wide_layer, inputs);
  const Dense old = rounded(scaled(random_matrix(32, 32, 9), 64), {dtype});

  for (const std::int64_t offset : {0, 1}) {
    const DeviceMatrix x(inputs.x, dtype, offset), bias(inputs.bias, dtype, offset),
        dy(inputs.dy, dtype, offset);
    const DeviceMatrix weight(inputs.weight), y(inputs.dy, dtype, offset), dx(inputs.x, dtype, offset);
    const DeviceMatrix dweight(old, dtype, offset), dbias(rows_of(old, 0, 1), dtype, offset);
    Linear layer = make_layer(inputs);
    layer.forward(64, x.view(), {weight.view(), {}, bias.view()}, y.view());
    layer.backward(64, x.view(), {weight.view()}, dy.view(), dx.view(), {dweight.view(), dbias.view()});

    // A second rounding would change a quarter of the values, and the order of a sum changes very few.
    expect_near(
        {y.read(), dx.read(), dweight.read(), dbias.read()},
        {rounded(wide.y, {dtype}), rounded(wide.dx, {dtype}), rounded(plus(wide.dweight, old), {dtype}),
         rounded(plus(wide.dbias, rows_of(old, 0, 1)), {dtype})},
        unit_roundoff(dtype) / 4);
  }
}

TEST_P(Products, TakeTheWeightsThatTheOptimizerWrites) {
  const Inputs inputs = random_inputs(kTokens, kIn, kOut);
  const TensorFormat format = recipe().weight_format();
  ScalingTensor weight({kOut, kIn}, format.dtype, format.scaling, test_context());
  ScalingTensor transposed({kIn, kOut}, format.dtype, format.scaling, test_context());
  const DeviceMatrix initial(inputs.weight);
  Config config;
  config.state = StatePrecision::fp32;
  const FP8Optimizer optimizer({{"w", {kOut, kIn}, weight.view(), {}, initial.view(), transposed.view()}},
                               config, test_context());
  Linear reference = make_layer(inputs);
  const Outputs expected = run(reference, inputs);

  for (const bool with_transposed : {true, false}) {
    const DeviceMatrix x(inputs.x), bias(inputs.bias), dy(inputs.dy), y(inputs.dy), dx(inputs.x);
    const LinearWeights weights{weight.view(), with_transposed ? transposed.view() : TensorView(),
                                bias.view()};
    Linear layer = make_layer(inputs);
    layer.forward(kTokens, x.view(), weights, y.view());
    layer.backward(kTokens, x.view(), weights, dy.view(), dx.view(), {});
    EXPECT_TRUE(is_near(y.read(), expected.y, kFloatError));
    // Blocks of one row have to be rounded again to run the other way.
    const bool rounds_twice = !with_transposed && format.scaling == Scaling::mxfp8;
    EXPECT_TRUE(is_near(dx.read(), expected.dx, rounds_twice ? unit_roundoff(format.dtype) : kFloatError));
  }
}

TEST_P(Products, PassANonFiniteGradientOnToTheOverflowCheck) {
  for (const double value : {INFINITY, NAN}) {
    Inputs inputs = random_inputs(kTokens, 32, 32);
    Linear layer = make_layer(inputs);
    inputs.dy.values.back() = value;
    const Outputs outputs = run(layer, inputs);
    EXPECT_FALSE(all_finite(outputs.dx));
    EXPECT_FALSE(all_finite(outputs.dweight));
    EXPECT_FALSE(all_finite(outputs.dbias));
  }
}

TEST_P(Products, OverflowAnFp16WeightGradientToInfinity) {
  const Inputs inputs{{32, 32, 100}, {32, 32}, {1, 32}, {32, 32, 100}};
  const DeviceMatrix x(inputs.x), weight(inputs.weight), dweight(inputs.weight, DType::f16);
  make_layer(inputs).backward(32, x.view(), {weight.view()}, x.view(), {}, {dweight.view()});
  EXPECT_EQ(dweight.read().at(0, 0), INFINITY);
}

TEST_P(Products, GiveZerosForZerosAndForNoTokens) {
  Linear layer(workspace_, options(32, 64));
  for (const std::int64_t tokens : {0, 3}) {
    const Inputs zeros{{tokens, 32}, {64, 32}, {1, 64}, {tokens, 64}};
    expect_near(run(layer, zeros), {zeros.dy, zeros.x, zeros.weight, zeros.bias}, 0);
  }
}

TEST_P(Products, ResumeExactlyFromSavedState) {
  Linear layer(workspace_, options(32, 32));
  Inputs large = random_inputs(16, 32, 32);
  large.x = scaled(large.x, 3);
  run(layer, large);
  Linear resumed(workspace_, options(32, 32));
  resumed.load_state(layer.save_state());
  for (const unsigned seed : {1, 2}) {
    const Inputs inputs = random_inputs(16, 32, 32, seed);
    expect_near(run(resumed, inputs), run(layer, inputs), 0);
  }
}

TEST_P(Products, GroupedOnesMatchALoopOfSingleOnes) {
  for (const std::int64_t alignment : {1, 32}) {
    const TokenGroups tokens{{5, 0, 32, 1, 0}, alignment};
    Dense x(0, 32), dy(0, 64), y(0, 64), dx(0, 32);
    std::vector<Outputs> expected;
    std::vector<DeviceMatrix> memory;
    const auto keep = [&](const Dense& values) { return memory.emplace_back(values).view(); };
    const auto append = [&](Dense& all, const Dense& part, double padding) {
      all.values.insert(all.values.end(), part.values.begin(), part.values.end());
      all.rows += detail::round_up(part.rows, alignment);
      all.values.resize(all.rows * all.cols, padding);
    };

    std::vector<LinearWeights> weights;
    std::vector<LinearGrads> grads;
    for (unsigned group = 0; group < tokens.counts.size(); ++group) {
      const Inputs inputs = random_inputs(tokens.counts[group], 32, 64, group);
      Linear single(workspace_, {"layer[" + std::to_string(group) + "]", 32, 64, recipe()});
      expected.push_back(run(single, inputs));
      append(x, inputs.x, NAN);
      append(dy, inputs.dy, NAN);
      append(y, expected.back().y, 0);
      append(dx, expected.back().dx, 0);
      weights.push_back({keep(inputs.weight), {}, keep(inputs.bias)});
      grads.push_back({keep({64, 32, NAN}), keep({1, 64, NAN}), false});
    }

    GroupedLinear grouped(workspace_, options(32, 64), std::ssize(tokens.counts));
    const DeviceMatrix all_x(x), all_dy(dy), all_y({y.rows, 64, NAN}), all_dx({dx.rows, 32, NAN});
    grouped.forward(tokens, all_x.view(), weights, all_y.view());
    grouped.backward(tokens, all_x.view(), weights, all_dy.view(), all_dx.view(), grads);
    for (std::size_t group = 0; group < expected.size(); ++group) {
      expect_near({all_y.read(), all_dx.read(), memory[4 * group + 2].read(), memory[4 * group + 3].read()},
                  {y, dx, expected[group].dweight, expected[group].dbias}, 1e-6);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Layers, Products, testing::ValuesIn(recipe_cases()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace fp8opt::test
