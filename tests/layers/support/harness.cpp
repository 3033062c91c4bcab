#include "tests/layers/support/harness.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include "base/log.h"
#include "fp8opt/error.h"

namespace fp8opt::test {

DeviceMatrix::DeviceMatrix(const Dense& values, DType dtype, std::int64_t offset)
    : device_(detail::make_device(test_context())),
      memory_(device_, values.values.size() + offset, "test data"),
      tensor_{.data = memory_.data(), .rows = values.rows, .cols = values.cols, .dtype = dtype} {
  if (values.values.empty()) return;
  tensor_.data = tensor_.codes_at(offset);
  const auto floats = make_buffer(std::vector<float>(values.values.begin(), values.values.end()));
  device_->cast(detail::float_ref(floats.data(), tensor_, tensor_.all()), tensor_, tensor_.all(), {});
  device_->wait();
}

Dense DeviceMatrix::read() const {
  Dense matrix(tensor_.rows, tensor_.cols);
  if (matrix.values.empty()) return matrix;
  const detail::Buffer<float> floats(device_, tensor_.size(), "test data");
  device_->cast(tensor_, detail::float_ref(floats.data(), tensor_, tensor_.all()), tensor_.all(), {});
  const std::vector<float> values = floats.read();
  matrix.values.assign(values.begin(), values.end());
  return matrix;
}

Inputs random_inputs(std::int64_t tokens, std::int64_t in, std::int64_t out, unsigned seed) {
  return {random_matrix(tokens, in, 4 * seed), scaled(random_matrix(out, in, 4 * seed + 1), 1.0 / 64),
          random_matrix(1, out, 4 * seed + 2), scaled(random_matrix(tokens, out, 4 * seed + 3), 8)};
}

Outputs run(Linear& layer, const Inputs& inputs, std::int64_t tokens) {
  const auto result_like = [](const Dense& matrix) { return DeviceMatrix({matrix.rows, matrix.cols, NAN}); };
  const DeviceMatrix x(inputs.x), weight(inputs.weight), bias(inputs.bias), dy(inputs.dy);
  const DeviceMatrix y = result_like(inputs.dy), dx = result_like(inputs.x);
  const DeviceMatrix dweight = result_like(inputs.weight), dbias = result_like(inputs.bias);
  if (tokens < 0) tokens = inputs.x.rows;

  const LinearWeights weights{.weight = weight.view(), .bias = bias.view()};
  layer.forward(tokens, x.view(), weights, y.view());
  layer.backward(tokens, x.view(), weights, dy.view(), dx.view(), {dweight.view(), dbias.view(), false});
  return {y.read(), dx.read(), dweight.read(), dbias.read()};
}

Outputs exact_outputs(const Inputs& in) {
  return {plus(product(in.x, in.weight), in.bias), product(in.dy, transpose(in.weight)),
          product(transpose(in.dy), transpose(in.x)), product(Dense(1, in.dy.rows, 1), transpose(in.dy))};
}

testing::AssertionResult is_near(const Dense& actual, const Dense& expected, double bound) {
  if (actual.rows != expected.rows || actual.cols != expected.cols) {
    return testing::AssertionFailure() << fmt::format("the shape is {} x {}, not {} x {}", actual.rows,
                                                      actual.cols, expected.rows, expected.cols);
  }
  const double error = relative_error(actual, expected);
  if (error <= bound) return testing::AssertionSuccess();

  std::vector<double> distances = plus(actual, scaled(expected, -1)).values;
  for (double& distance : distances) distance = std::isnan(distance) ? INFINITY : std::abs(distance);
  const std::int64_t worst = std::ranges::max_element(distances) - distances.begin();
  return testing::AssertionFailure() << fmt::format(
             "the relative error is {:.3g} and its bound {:.3g}; {} of {} x {} values differ, and the worst, "
             "at [{}, {}], is {:.9g} in place of {:.9g}",
             error, bound, std::ssize(distances) - std::ranges::count(distances, 0.0), actual.rows,
             actual.cols, worst / actual.cols, worst % actual.cols, actual.values[worst],
             expected.values[worst]);
}

void expect_near(const Outputs& actual, const Outputs& expected, double tolerance) {
  EXPECT_TRUE(is_near(actual.y, expected.y, tolerance));
  EXPECT_TRUE(is_near(actual.dx, expected.dx, tolerance));
  EXPECT_TRUE(is_near(actual.dweight, expected.dweight, tolerance));
  EXPECT_TRUE(is_near(actual.dbias, expected.dbias, tolerance));
}

std::vector<RecipeCase> recipe_cases() {
  const Recipe current = Recipe::named("bf16_with_fp8_current_scaling_mixed");
  Recipe power_of_two = current;
  power_of_two.fp8_recipe = Fp8Scaling::power_of_two;
  Recipe hif8 = current;
  hif8.fp8 = Fp8Format::hif8;
  Recipe wide_weight_gradient = current;
  wide_weight_gradient.fp8_wgrad = false;
  return {{"fp32", {}},
          {"bf16", Recipe::named("bf16_mixed")},
          {"fp16", Recipe::named("fp16_mixed")},
          {"current", current},
          {"power_of_two", power_of_two},
          {"wide_weight_gradient", wide_weight_gradient},
          {"hif8", hif8},
          {"delayed", Recipe::named("fp16_with_fp8_delayed_scaling_mixed")},
          {"blockwise", Recipe::named("bf16_with_fp8_subchannel_scaling_mixed")},
          {"mxfp8", Recipe::named("bf16_with_mxfp8_mixed")},
          {"nvfp4", Recipe::named("bf16_with_nvfp4_mixed")}};
}

Recipe recipe_case(const std::string& name) {
  for (const RecipeCase& entry : recipe_cases()) {
    if (entry.name == name) return entry.recipe;
  }
  throw ArgumentError("no recipe case " + name);
}

void RecipeTest::SetUp() {
  if (test_context().backend == Backend::cpu) return;
  // The output shows which kernels a GPU lacks. Without one that gives plain fp32, the operands are decoded,
  // and a wrong description of them would pass every test.
  detail::redirect_log([](bool is_warning, const std::string& line) {
    if (is_warning) std::cout << "warning: " << line << '\n';
    EXPECT_EQ(line.find("giving f32,"), std::string::npos) << line;
  });
  try {
    const Linear probe(workspace_, options(128, 128));
  } catch (const DeviceError& error) {
    GTEST_SKIP() << error.what();
  }
}

bool RecipeTest::has_products(const Recipe& wanted) const {
  try {
    const Linear probe(workspace_, {"probe", 128, 128, wanted});
    return true;
  } catch (const DeviceError&) {
    return false;
  }
}

}  // namespace fp8opt::test
