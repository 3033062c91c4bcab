// Weights that are written or moved, and loads, where the ranks do not all do the same.
#include <gmock/gmock.h>

#include "tests/comm/support/rank_model.h"
#include "tests/comm/support/ranks.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

RANK_TEST(WrittenWeights, AreTakenUpByEachRankForItself) {
  constexpr std::int64_t kSize = 8192;
  for (const StatePrecision state : {StatePrecision::fp8, StatePrecision::lean, StatePrecision::compact}) {
    Context context = world_context();
    context.data_parallel = context.world;
    Config config = sgd(1);
    config.state = state;
    config.zero_stage = 1;
    RankModel model(context);
    model.add({.name = "w", .weight = DType::bf16}, std::vector(kSize, 1.0F), std::vector(kSize, 0x1p-12F));
    FP8Optimizer optimizer = model.optimizer(config);
    optimizer.step();

    // All write 5 into the first half. Only the last rank then moves its weight.
    const auto device = detail::make_device(context);
    Parameter& parameter = model.parameters[0];
    const std::vector<std::uint16_t> fives(kSize / 2, 0x40A0);
    device->upload(parameter.weight.data, fives.data(), kSize);
    optimizer.take_weights({parameter});
    const detail::Buffer<std::uint16_t> elsewhere(device, kSize, "a weight");
    if (this_rank() == rank_count() - 1) {
      device->copy(elsewhere.data(), parameter.weight.data, 2 * kSize);
      parameter.weight.data = elsewhere.data();
      optimizer.take_weights({parameter});
    }
    EXPECT_EQ(optimizer.read_master("w").back(), 1 - 0x1p-12F);

    model.write_gradient(0, std::vector(kSize, 0.5F));
    optimizer.step();
    std::vector expected(kSize / 2, 4.5F);
    expected.resize(kSize, 0.5F);
    EXPECT_EQ(model.weight(0), expected);
  }
}

RANK_TEST(LoadOptions, HaveToAgree) {
  if (rank_count() == 1) return;
  RankModel model(world_context());
  model.add({"w"}, {}, {1});
  FP8Optimizer optimizer = model.optimizer({});
  EXPECT_TRUE(throws_naming([&] { optimizer.load("nowhere", {.stage = this_rank() == 0 ? 2 : 0}); },
                            {"stage 0", "rank 0 with", "stage 2"}));
}

}  // namespace
}  // namespace fp8opt::test
