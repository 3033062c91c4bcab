#include <gmock/gmock.h>

#include <cmath>

#include "tests/checkpoint/scratch.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"
#include "tests/support/host_momentum.h"
#include "tests/support/products.h"
#include "tests/support/warnings.h"

namespace fp8opt::test {
namespace {

Config averaging(StatePrecision state, double decay = 0.75) {
  return {.optimizer = {{.lr = 0.02}}, .state = state, .weight_average = decay};
}

// As torch.optim.swa_utils.AveragedModel, it starts from the first update.
void expect_average_of_masters(Model& model, const Config& config) {
  FP8Optimizer optimizer = model.optimizer(config);
  std::vector<std::vector<float>> averages;
  for (const Parameter& parameter : model.parameters()) {
    averages.push_back(optimizer.read_master(parameter.name));
    EXPECT_EQ(optimizer.read_slot(parameter.name, "weight_average"), averages.back());
  }
  for (int step = 0; step < 4; ++step) {
    for (std::size_t index = 0; index < model.size(); ++index)
      model[index].grad.write(gaussian(std::ssize(averages[index]), 10 * step + index), 0.03F);
    optimizer.measure();
    optimizer.skip();
    optimizer.step();
    for (std::size_t index = 0; index < model.size(); ++index) {
      const std::string& name = model[index].parameter.name;
      const std::vector<float> master = optimizer.read_master(name);
      for (std::size_t i = 0; i < master.size(); ++i)
        averages[index][i] =
            step == 0 ? master[i] : std::fma(0.75F, averages[index][i] - master[i], master[i]);
      EXPECT_TRUE(optimizer.read_slot(name, "weight_average") == averages[index])
          << name << ", step " << step;
    }
  }
}

TEST(WeightAverage, FollowsTheMastersInEveryStateAndChangesNothingElse) {
  for (const StatePrecision state : kAllStates) {
    Model model = mixed_model();
    expect_average_of_masters(model, averaging(state));

    Model plain = mixed_model();
    FP8Optimizer with = model.optimizer(averaging(state));
    FP8Optimizer without = plain.optimizer(averaging(state, 0));
    write_gradients(model, 0);
    write_gradients(plain, 0);
    with.step();
    without.step();
    EXPECT_TRUE(model.snapshot(with, {"m", "v"}) == plain.snapshot(without, {"m", "v"}));
    EXPECT_EQ(with.state_bytes() - without.state_bytes(), 4 * (8269 + 9216 + 4096 + 4500 + 33));
    EXPECT_TRUE(throws_naming([&] { without.read_slot("f32", "weight_average"); }, {"no slot"}));
  }
}

TEST(WeightAverage, FollowsMuonAndSubclassesToo) {
  Model model({{"muon", gaussian(4160, 1, 0.02), DType::e4m3},
               {"all", gaussian(4100, 2), DType::f32},
               {"one", gaussian(4100, 3), DType::bf16}},
              with_products());
  model[0].parameter.shape = {32, 130};
  Config config = averaging(StatePrecision::compact);
  config.optimizer.type = OptimizerType::muon;
  config.groups = {{.name = "all", .optimizer = std::make_shared<HostMomentum>(false), .patterns = {"all"}},
                   {.name = "one", .optimizer = std::make_shared<HostMomentum>(true), .patterns = {"one"}}};
  expect_average_of_masters(model, config);
}

TEST(WeightAverage, IsSavedAndMayBeginOrEndAtALoad) {
  const Scratch scratch;
  Model model = mixed_model();
  FP8Optimizer optimizer = model.optimizer(averaging(StatePrecision::compact));
  for (int step = 0; step < 2; ++step) {
    write_gradients(model, step);
    optimizer.step();
  }
  optimizer.save(scratch / "with");
  Model other = mixed_model();
  FP8Optimizer again = other.optimizer(averaging(StatePrecision::compact));
  again.load(scratch / "with");
  const std::vector<std::string> slots{"m", "v", "weight_average"};
  EXPECT_TRUE(other.snapshot(again, slots) == model.snapshot(optimizer, slots));

  const auto warnings = collect_warnings();
  FP8Optimizer without = other.optimizer(averaging(StatePrecision::compact, 0));
  without.load(scratch / "with");
  EXPECT_THAT(*warnings, testing::ElementsAre(testing::HasSubstr("weight_average is not set")));
  EXPECT_TRUE(other.snapshot(without, {"m", "v"}) == model.snapshot(optimizer, {"m", "v"}));
  without.save(scratch / "without");

  for (const auto& [path, with_state] : {std::pair{"without", true}, {"with", false}}) {
    FP8Optimizer later = other.optimizer(averaging(StatePrecision::compact));
    later.load(scratch / path, {.optimizer_state = with_state});
    for (const Parameter& parameter : other.parameters())
      EXPECT_EQ(later.read_slot(parameter.name, "weight_average"), optimizer.read_master(parameter.name));
  }
}

}  // namespace
}  // namespace fp8opt::test
