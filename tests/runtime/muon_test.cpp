// Muon against its definition in float64.
#include <gmock/gmock.h>

#include <cmath>

#include "base/text.h"
#include "tests/runtime/muon_model.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

// The largest error of any of them.
double follow(Model& model, const Config& config, std::vector<Followed> matrices, int steps = 4) {
  FP8Optimizer optimizer = model.optimizer(config);
  for (int step = 0; step < steps; ++step) {
    write_uneven(model, step);
    optimizer.step();
    const MuonFloats gradient = model[0].grad.read();
    for (Followed& matrix : matrices) matrix.reference.step(matrix.pick(gradient));
  }
  double worst = 0;
  for (const Followed& matrix : matrices) {
    EXPECT_FALSE(std::isnan(matrix.error(optimizer)));
    worst = std::max(worst, matrix.error(optimizer));
  }
  return worst;
}

TEST(Muon, FollowsFloat64WhateverTheShape) {
  for (const auto& [rows, cols] : {std::pair{48, 48}, {40, 50}, {33, 131}, {131, 33}, {2, 3}}) {
    Model model = shaped_model({{"w", {rows, cols}}});
    Config config = muon_config();
    config.optimizer.weight_decay = 0.5;
    Followed matrix(model, rows, cols);
    matrix.reference.weight_decay = 0.5;
    EXPECT_LT(follow(model, config, {matrix}), kExactMuonError) << rows << " x " << cols;
  }
}

TEST(Muon, SymmetricProductsInStripsFollowFloat64) {
  CPU_ONLY();  // a GPU takes strips only of much larger matrices
  for (const auto& [rows, cols] : {std::pair{259, 270}, {400, 260}}) {
    for (const bool bf16 : {false, true}) {
      Model model = shaped_model({{"w", {rows, cols}}}, DType::f32, with_products(test_context(), bf16));
      EXPECT_LT(follow(model, muon_config(), {{model, rows, cols}}, 1), bf16 ? 0.03 : kExactMuonError);
    }
  }
}

TEST(Muon, TakesBf16ProductsWhereTheyAreFasterUnlessToldOtherwise) {
  for (const auto& [rows, cols] : {std::pair{64, 64}, {48, 192}, {192, 48}}) {
    Model model = shaped_model({{"w", {rows, cols}}}, DType::f32, with_products(test_context(), true));
    Config config = muon_config();
    EXPECT_THAT(follow(model, config, {{model, rows, cols}}),
                testing::AllOf(testing::Gt(1e-3), testing::Lt(0.03)));
    config.muon.fp32_products = true;
    EXPECT_LT(follow(model, config, {{model, rows, cols}}), kExactMuonError);
  }
}

TEST(Muon, HasEachScalingWithAndWithoutNesterov) {
  for (const auto& [scaling, tall, wide] : {std::tuple{MuonScaling::shape, 2.0, 1.0},
                                            {MuonScaling::match_adamw, 1.6, 1.6},
                                            {MuonScaling::spectral, 8.0, 8.0},
                                            {MuonScaling::unit_rms, 2.0, 0.5}}) {
    for (const int rows : {16, 64}) {
      Model model = shaped_model({{"w", {rows, 80 - rows}}});
      Config config = muon_config();
      config.muon = {.momentum = 0.8, .nesterov = rows == 16, .scaling = scaling, .extra_scale = 3};
      Followed matrix(model, rows, 80 - rows);
      matrix.reference.scale = 3 * (rows == 64 ? tall : wide);
      matrix.reference.momentum = 0.8;
      matrix.reference.nesterov = rows == 16;
      EXPECT_LT(follow(model, config, {matrix}), kExactMuonError);
    }
  }
}

// The sets are those of NVIDIA's Emerging-Optimizers.
TEST(Muon, HasEachSetOfCoefficients) {
  using Steps = std::vector<std::array<double, 3>>;
  Steps deepseek(8, {3.4445, -4.7750, 2.0315});
  deepseek.insert(deepseek.end(), 2, {2, -1.5, 0.5});
  const std::pair<MuonConfig, Steps> cases[] = {
      {{.coefficients = MuonCoefficients::quintic, .steps = 6},
       {{4.0848, -6.8946, 2.9270},
        {3.9505, -6.3029, 2.6377},
        {3.7418, -5.5913, 2.3037},
        {2.8769, -3.1427, 1.2046},
        {2.8366, -3.0525, 1.2012},
        {4.0848, -6.8946, 2.9270}}},
      {{.coefficients = MuonCoefficients::polar_express, .steps = 9},
       {{8.2051, -22.9019, 16.4607},
        {4.0664, -2.8612, 0.5184},
        {3.9096, -2.8234, 0.5250},
        {3.2856, -2.4153, 0.4853},
        {2.2779, -1.6198, 0.3985},
        {1.8726, -1.2307, 0.3585},
        {1.8564, -1.2132, 0.3568},
        {1.875, -1.25, 0.375},
        {1.875, -1.25, 0.375}}},
      {{.coefficients = MuonCoefficients::deepseek_v4}, deepseek},
      {{.own_coefficients = {{3, -2, 0}, {1.5, -0.5, 0}}, .steps = 3},
       {{3, -2, 0}, {1.5, -0.5, 0}, {1.5, -0.5, 0}}}};
  for (const auto& [muon, steps] : cases) {
    Model model = shaped_model({{"w", {24, 70}}});
    Config config = muon_config();
    config.muon = muon;
    Followed matrix(model, 24, 70);
    matrix.reference.coefficients = steps;
    EXPECT_LT(follow(model, config, {matrix}), kExactMuonError);
  }
}

// Matrices of 20 x 30 share blocks of the state, and those of 32 x 64 make several batches on a CPU.
TEST(Muon, AStackIsABatchOfMatrices) {
  for (const MuonShape& shape : {MuonShape{3, 20, 30}, MuonShape{7, 5, 32, 64}}) {
    Model model = shaped_model({{"w", shape}});
    const std::int64_t rows = shape[shape.size() - 2];
    const std::int64_t size = rows * shape.back();
    std::vector<Followed> matrices;
    for (std::int64_t first = 0; first < detail::element_count(shape, "it"); first += size)
      matrices.emplace_back(model, rows, shape.back(), [first](std::int64_t i) { return first + i; });
    EXPECT_LT(follow(model, muon_config(), matrices, 2), kExactMuonError);
  }
}

TEST(Muon, AFilterIsOneMatrix) {
  Model model = shaped_model({{"w", {16, 8, 3, 3}}});
  EXPECT_LT(follow(model, muon_config(), {{model, 16, 72}}), kExactMuonError);
}

// As in Megatron, the rows go query group by query group: 16 of Q, 4 of K and 4 of V.
TEST(Muon, SplitsInterleavedQkvInEachLayerOfAStack) {
  Model model = shaped_model({{"w", {2, 72, 20}}});
  std::vector<Followed> matrices;
  for (const std::int64_t layer : {0, 1}) {
    for (const auto& [first_row, rows] : {std::pair{0, 16}, {16, 4}, {20, 4}}) {
      matrices.emplace_back(model, 3 * rows, 20, [=, first = first_row, height = rows](std::int64_t i) {
        return (layer * 72 + i / 20 / height * 24 + first + i / 20 % height) * 20 + i % 20;
      });
    }
  }
  EXPECT_LT(follow(model, splitting({16, 4, 4}), matrices), kExactMuonError);
}

// GPT-2 stores its QKV as [in, out].
TEST(Muon, SplitsColumnsIfTheSizesDoNotFillTheRows) {
  Model model = shaped_model({{"w", {24, 72}}});
  std::vector<Followed> matrices;
  for (const std::int64_t first : {0, 24, 48})
    matrices.emplace_back(model, 24, 24, [first](std::int64_t i) { return i / 24 * 72 + first + i % 24; });
  EXPECT_LT(follow(model, splitting({24, 24, 24}), matrices), kExactMuonError);
  EXPECT_TRUE(throws_naming([&] { model.optimizer(splitting({5, 6})); }, {"'w'", "24 x 72", "[5, 6]"}));
}

TEST(Muon, CompactTakesThreeBytesAndFollowsClosely) {
  for (const DType weight : {DType::bf16, DType::e4m3}) {
    Model model = shaped_model({{"w", {64, 128}}}, weight);
    const double bytes =
        static_cast<double>(model.optimizer(muon_config(StatePrecision::compact)).state_bytes());
    EXPECT_LE(bytes / (64 * 128), weight == DType::bf16 ? 3.03 : 4.03);
    EXPECT_LT(follow(model, muon_config(StatePrecision::compact), {{model, 64, 128}}, 30), 0.005);
  }
}

TEST(Muon, WritesFp8WeightsAsTheyOutgrowTheirScale) {
  Model model = shaped_model({{"w", {64, 64}}}, DType::e4m3);
  Config config = muon_config(StatePrecision::compact);
  config.optimizer.lr = 1;
  FP8Optimizer optimizer = model.optimizer(config);
  const float first_scale_inv = model[0].weight.scale_inv();
  write_uneven(model, 0);
  optimizer.step();
  EXPECT_GT(model[0].weight.scale_inv(), first_scale_inv);
  TestArray expected(model.context(), DType::e4m3, 64 * 64, 0);
  expected.write(optimizer.read_master("w"), model[0].weight.scale_inv());
  EXPECT_EQ(model[0].weight.codes(), expected.codes());
}

TEST(Muon, ZeroGradientsOnlyDecayAndAMissingOneChangesNothing) {
  Model model = shaped_model({{"w", {8, 16}}, {"idle", {8, 16}}, {"busy", {8, 16}}});
  Config config = muon_config();
  config.optimizer.weight_decay = 1;
  FP8Optimizer optimizer = model.optimizer(config);
  write_uneven(model, 0);
  model[0].grad.write(MuonFloats(128));
  optimizer.set_grad("idle", {});
  optimizer.step();
  EXPECT_FLOAT_EQ(model[0].weight.read()[5], 0.98F * model[0].initial.read()[5]);
  EXPECT_EQ(model[1].weight.read(), model[1].initial.read());
  EXPECT_NE(model[2].weight.read(), model[2].initial.read());
}

TEST(Muon, ReleasedGradientsGiveTheBitsOfBorrowedOnes) {
  const std::vector<std::pair<std::string, MuonShape>> shapes{
      {"a", {64, 80}}, {"v", {9}}, {"b", {3, 32, 48}}, {"c", {64, 80}}};
  Model borrowed = shaped_model(shapes, DType::bf16);
  Model released = shaped_model(shapes, DType::bf16);
  Config config = muon_config(StatePrecision::compact);
  FP8Optimizer expected = borrowed.optimizer(config);
  config.gradients = GradientMode::released;
  FP8Optimizer optimizer = released.optimizer(config);
  for (int step = 0; step < 2; ++step) {
    write_uneven(borrowed, step);
    write_uneven(released, step);
    expected.step();
    take_all(optimizer, released, step);
    optimizer.step();
  }
  EXPECT_TRUE(released.snapshot(optimizer, {"m"}) == borrowed.snapshot(expected, {"m"}));
}

// Two staged matrices of 2^15 floats, both twice more, and four squares of 2^14 for each.
TEST(Muon, ItsScratchDoesNotGrowWithTheModel) {
  CPU_ONLY();  // a GPU's batch is larger than a test's model
  for (const std::int64_t layers : {2, 24}) {
    const Model model = shaped_model({{"w", {layers, 128, 256}}, {"x", {layers, 128, 256}}});
    EXPECT_THAT(
        model.optimizer(muon_config()).summary(),
        testing::HasSubstr("scratch     " + detail::bytes_text(2 * 4 * (3 * 0x1p15 + 4 * 0x1p14)) + "\n"));
  }
}

}  // namespace
}  // namespace fp8opt::test
