// Muon against its definition in float64.
#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "base/text.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"
#include "tests/support/products.h"
#include "tests/support/reference_muon.h"

namespace fp8opt::test {
namespace {

using MuonFloats = std::vector<float>;
using MuonShape = std::vector<std::int64_t>;

constexpr double kExactMuonError = 1e-3;

Config muon_config(StatePrecision state = StatePrecision::fp32) {
  Config config{.optimizer = {{.lr = 0.02}, OptimizerType::muon}};
  config.state = state;
  return config;
}

Model shaped_model(const std::vector<std::pair<std::string, MuonShape>>& shapes, DType weight = DType::f32,
                   const Context& context = with_products()) {
  std::vector<TensorSpec> specs;
  specs.reserve(shapes.size());
  for (const auto& [name, shape] : shapes)
    specs.push_back({name, gaussian(detail::element_count(shape, name), specs.size(), 0.02), weight});
  Model model(specs, context);
  for (std::size_t index = 0; index < shapes.size(); ++index)
    model[index].parameter.shape = shapes[index].second;
  return model;
}

// Rows and columns of unlike sizes, and a part that stays from step to step, as real gradients have.
MuonFloats uneven_gradient(std::int64_t size, std::int64_t cols, int step) {
  MuonFloats values = gaussian(size, 1000 + step);
  const MuonFloats lasting = gaussian(size, 999);
  for (std::int64_t i = 0; i < size; ++i)
    values[i] = (values[i] + 0.3F * lasting[i]) / static_cast<float>((1 + i / cols % 7) * (1 + i % cols % 3));
  return values;
}

void write_uneven(Model& model, int step, float factor = 1) {
  for (std::size_t index = 0; index < model.size(); ++index) {
    const MuonShape& shape = model[index].parameter.shape;
    MuonFloats values = uneven_gradient(detail::element_count(shape, "it"), shape.back(), step + 50 * index);
    for (float& value : values) value *= factor;
    model[index].grad.write(values);
  }
}

// One matrix inside a tensor, by the index that each of its elements has there.
struct Followed {
  Followed(Model& model, std::int64_t rows, std::int64_t cols,
           std::function<std::int64_t(std::int64_t)> index = std::identity())
      : index_of(std::move(index)),
        size(rows * cols),
        start(pick(model[0].initial.read())),
        reference{rows, cols, {start.begin(), start.end()}} {
    reference.scale = std::sqrt(std::max(1.0, static_cast<double>(rows) / static_cast<double>(cols)));
  }

  MuonFloats pick(const MuonFloats& all) const {
    MuonFloats values(size);
    for (std::int64_t i = 0; i < size; ++i) values[i] = all.at(index_of(i));
    return values;
  }
  double error(const FP8Optimizer& optimizer) const {
    return displacement_error(start, pick(optimizer.read_master("w")), reference.weights());
  }

  std::function<std::int64_t(std::int64_t)> index_of;
  std::int64_t size;
  MuonFloats start;
  ReferenceMuon reference;
};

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

Config splitting(std::vector<std::int64_t> sizes) {
  Config config = muon_config();
  config.groups = {{.name = "qkv", .patterns = {"w"}, .split = std::move(sizes)}};
  return config;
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

TEST(Muon, LeavesEmbeddingsTheOutputLayerAndVectorsToAdamW) {
  const std::vector<std::pair<std::string, MuonShape>> shapes{{"transformer.wte.weight", {30, 8}},
                                                              {"model.embed_tokens.weight", {30, 8}},
                                                              {"lm_head.weight", {30, 8}},
                                                              {"h.0.bias", {8}},
                                                              {"gain", {1, 8}},
                                                              {"h.0.attention.out.weight", {8, 8}},
                                                              {"h.1.attention.out.weight", {8, 8}}};
  Model model = shaped_model(shapes);
  Model apart = shaped_model(shapes);
  Config config = muon_config();
  config.optimizer.beta1 = 0.8;
  config.muon.adamw_lr = 0.003;
  FP8Optimizer optimizer = model.optimizer(config);
  FP8Optimizer adamw = apart.optimizer({.optimizer = {{.lr = 0.003, .beta1 = 0.8}}});
  for (int step = 0; step < 2; ++step) {
    write_uneven(model, step);
    write_uneven(apart, step);
    optimizer.step();
    adamw.step();
  }
  for (std::size_t index = 0; index < shapes.size(); ++index)
    EXPECT_EQ(model[index].weight.read() == apart[index].weight.read(), index < 5) << shapes[index].first;
  EXPECT_THAT(optimizer.summary(),
              testing::HasSubstr("muon takes 2 tensors in group default: 'h.*.attention.out.weight'\n"));
  EXPECT_THAT(optimizer.summary(), testing::HasSubstr("adamw takes 5 tensors in group 'adamw': 'gain', "));

  optimizer.set_lr("", 0.04);
  EXPECT_DOUBLE_EQ(optimizer.lr("adamw"), 0.006);
  config.muon.adamw_patterns.clear();
  EXPECT_THAT(model.optimizer(config).summary(), testing::HasSubstr("muon takes 5 tensors"));
  EXPECT_EQ(model.optimizer(optimizer.config()).config().groups.size(), 1);
}

TEST(Muon, AWeightThatIsTiedToTheOutputLayerGoesToAdamW) {
  Model model = shaped_model({{"tokens", {30, 8}}});
  std::vector<Parameter> parameters(2, model[0].parameter);
  parameters[1].name = "lm_head";
  EXPECT_EQ(FP8Optimizer(parameters, muon_config(), model.context()).read_slot("tokens", "v").size(), 240);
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

TEST(Muon, ResumesBitForBitAndRefusesAnotherUpdate) {
  const Scratch scratch;
  Model model = shaped_model({{"w", {64, 80}}, {"bias", {5000}}}, DType::e4m3);
  Model resumed = shaped_model({{"w", {64, 80}}, {"bias", {5000}}}, DType::e4m3);
  Config config = muon_config(StatePrecision::compact);
  FP8Optimizer optimizer = model.optimizer(config);
  write_uneven(model, 0);
  optimizer.step();
  optimizer.save(scratch / "run");

  config.muon.momentum = 0.5;  // the saved one wins
  config.muon.adamw_lr = 1;
  FP8Optimizer again({scratch / "run"}, resumed.parameters(), config, resumed.context());
  write_uneven(model, 1);
  write_uneven(resumed, 1);
  optimizer.step();
  again.step();
  EXPECT_TRUE(resumed.snapshot(again, {"m"}) == model.snapshot(optimizer, {"m"}));

  config.muon.scaling = MuonScaling::spectral;
  FP8Optimizer other = resumed.optimizer(config);
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { other.load(scratch / "run"); },
                                             {"muon.scaling \"shape\"", "\"spectral\"", "keep_settings"}));
  EXPECT_EQ(other.load(scratch / "run", {.keep_settings = true}).step, 1);
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { resumed.optimizer({}).load(scratch / "run"); },
                                             {"'muon'", "'adamw'"}));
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

TEST(Muon, AdamWsGroupsFollowTheSettingsThatTheyComeFrom) {
  const Model model = shaped_model({{"w", {8, 8}}, {"bias", {8}}});
  Config config = muon_config();
  config.muon.adamw_lr = 0.001;
  config.groups = {{.name = "no_decay", .weight_decay = 0, .max_dims = 1}, {.name = "slow", .lr = 0.5}};
  config = Config(model.optimizer(config).config());
  const auto rates = [&] {
    const FP8Optimizer optimizer = model.optimizer(config);
    return std::vector{optimizer.lr("adamw"), optimizer.lr("no_decay.adamw"), optimizer.lr("slow.adamw")};
  };
  EXPECT_THAT(rates(), testing::ElementsAre(0.001, 0.001, 0.5));
  config.muon.adamw_lr = 0.002;
  EXPECT_THAT(rates(), testing::ElementsAre(0.002, 0.002, 0.5));
  config.groups.resize(2);
  config.groups.push_back(
      {.name = "adamw", .optimizer = OptimizerConfig{{.lr = 0.003}, OptimizerType::lion}});
  EXPECT_THAT(rates(), testing::ElementsAre(0.003, 0.003, 0.5));
  EXPECT_THAT(model.optimizer(config).summary(),
              testing::HasSubstr("lion takes 1 tensor in group 'no_decay.adamw'"));
  config.groups.back().optimizer = config.optimizer;
  EXPECT_TRUE(throws_naming<ConfigError>([&] { model.optimizer(config); }, {"'adamw'", "another optimizer"}));
}

TEST(Muon, ALoadGoesByEachParametersOptimizerWhateverItsGroup) {
  const Scratch scratch;
  const Model model = shaped_model({{"w", {48, 8}}, {"bias", {8}}});
  Config config = muon_config();
  config.muon.adamw_lr = 3e-4;
  model.optimizer(config).save(scratch / "run");

  Config turned{.optimizer = {{.lr = 3e-4}}, .muon = {.steps = 5}};
  turned.groups = {{.name = "matrices", .optimizer = config.optimizer, .min_dims = 2}};
  const FP8Optimizer resumed({scratch / "run"}, model.parameters(), turned, model.context());
  EXPECT_EQ(resumed.lr(), 3e-4);
  EXPECT_EQ(resumed.lr("matrices"), 0.02);
  EXPECT_TRUE(throws_naming<CheckpointError>(
      [&] {
        model.optimizer(splitting({16, 16, 16})).load(scratch / "run");
      },
      {"split []", "split [16, 16, 16]"}));
}

TEST(Muon, AfterProductsHaveFailedNothingIsSaved) {
  struct Failing final : MatrixProducts {
    void multiply(const Product& /*product*/, void* /*stream*/) override { throw DeviceError("no kernel"); }
  };
  const Scratch scratch;
  Context context = test_context();
  context.products = std::make_shared<Failing>();
  Model model = shaped_model({{"w", {8, 8}}}, DType::f32, context);
  FP8Optimizer optimizer = model.optimizer(muon_config());
  EXPECT_TRUE(throws_naming<DeviceError>([&] { optimizer.step(); }, {"no kernel"}));
  EXPECT_TRUE(
      throws_naming<CheckpointError>([&] { optimizer.save(scratch / "run"); }, {"Muon", "incomplete"}));
}

// DeepSpeed clipped after orthogonalizing, when clipping no longer keeps a spike out of the momentum.
TEST(MuonFaults, ClippingComesBeforeTheMomentum) {
  Model model = shaped_model({{"w", {24, 40}}});
  Config config = muon_config();
  config.gradient_clipping = 1;
  config.loss_scale.initial = 64;
  FP8Optimizer optimizer = model.optimizer(config);
  Followed matrix(model, 24, 40);
  for (int step = 0; step < 3; ++step) {
    write_uneven(model, step, step == 1 ? 1e5F : 1);
    optimizer.step();
    const MuonFloats gradient = model[0].grad.read();
    const double norm =
        std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0)) / 64;
    EXPECT_EQ(norm > 1, step == 1);
    matrix.reference.step(gradient, std::min(1.0, 1 / norm) / 64);
  }
  EXPECT_LT(matrix.error(optimizer), kExactMuonError);
}

// It let an overflow into the momentum, from where it never left.
TEST(MuonFaults, AnOverflowOrAVetoChangesNothing) {
  Model model = shaped_model({{"w", {64, 64}}, {"bias", {8}}}, DType::e4m3);
  Model clean = shaped_model({{"w", {64, 64}}, {"bias", {8}}}, DType::e4m3);
  FP8Optimizer optimizer = model.optimizer(muon_config(StatePrecision::compact));
  FP8Optimizer expected = clean.optimizer(muon_config(StatePrecision::compact));
  for (std::size_t step = 0; step < 2; ++step) {
    write_uneven(model, 7);
    optimizer.measure();
    optimizer.skip();
    model[step].grad.write_code(3, 0x7F800000);
    optimizer.step();
    EXPECT_EQ(optimizer.last_step().skip_reason, SkipReason::overflow);
    write_uneven(model, static_cast<int>(step));
    write_uneven(clean, static_cast<int>(step));
    optimizer.step();
    expected.step();
  }
  EXPECT_TRUE(model.snapshot(optimizer, {"m"}) == clean.snapshot(expected, {"m"}));
}

// It advanced the momentum and iterated on each micro-batch.
TEST(MuonFaults, MicroBatchesAreSummedFirst) {
  Model model = shaped_model({{"w", {24, 40}}});
  Config config = muon_config();
  config.gradients = GradientMode::held;
  config.held_dtype = DType::f32;
  FP8Optimizer optimizer = model.optimizer(config);
  Followed matrix(model, 24, 40);
  for (int step = 0; step < 2; ++step) {
    MuonFloats sum(matrix.size);
    for (int micro = 0; micro < 3; ++micro) {
      write_uneven(model, 3 * step + micro);
      std::ranges::transform(sum, model[0].grad.read(), sum.begin(), std::plus());
      take(optimizer, model[0]);
    }
    optimizer.step();
    matrix.reference.step(sum);
  }
  EXPECT_LT(matrix.error(optimizer), kExactMuonError);
}

// In some configurations it took plain momentum steps, and said nothing.
TEST(MuonFaults, ItIteratesInEveryStateAndModeOrSaysWhyNot) {
  for (const StatePrecision state : kAllStates) {
    for (const GradientMode mode : {GradientMode::borrowed, GradientMode::held, GradientMode::released}) {
      Model model = shaped_model({{"w", {32, 128}}}, DType::f16);
      Config config = muon_config(state);
      config.gradients = mode;
      config.offload = mode == GradientMode::held ? 1 : 0;
      config.zero_stage = 2;
      FP8Optimizer optimizer = model.optimizer(config);
      Followed matrix(model, 32, 128);
      write_uneven(model, 0);
      if (mode != GradientMode::borrowed) take(optimizer, model[0]);
      optimizer.step();
      matrix.reference.step(model[0].grad.read());
      EXPECT_LT(matrix.error(optimizer), 0.01);
    }
  }
  Model model = shaped_model({{"w", {8, 8}}}, DType::f32, test_context());
  EXPECT_TRUE(throws_naming([&] { model.optimizer(muon_config()); }, {"Muon", "Context::products"}));
  Model half = shaped_model({{"w", {8, 8}}});
  half[0].parameter.place = {{16, 8}, {0, 0}};
  EXPECT_TRUE(throws_naming([&] { half.optimizer(muon_config()); }, {"whole matrices", "'w'"}));
}

}  // namespace
}  // namespace fp8opt::test
