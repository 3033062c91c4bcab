// State that is kept in the host's memory.
#include <gmock/gmock.h>

#include "tests/checkpoint/scratch.h"
#include "tests/cuda/snapshot.h"

namespace fp8opt::test {
namespace {

TEST(CudaOffload, AnyShareGivesTheBitsOfTheCpu) {
  for (const StatePrecision state : kAllStates) {
    Config config{.gradient_clipping = 1, .state = state};
    const Snapshot expected = after_steps(config, 1, {});
    for (const double share : {0.4, 1.0}) {
      config.offload = share;
      EXPECT_TRUE(after_steps(config, 1, test_context()) == expected);
    }
  }
}

TEST(CudaOffload, WholeTensorsGoToTheHostUntilTheShareIsReached) {
  Model model{
      {"a", std::vector<float>(1024)}, {"b", std::vector<float>(1024)}, {"c", std::vector<float>(2048)}};
  const auto summary = [&](double share) {
    return model.optimizer({.state = StatePrecision::fp32, .offload = share}).summary();
  };
  // The weights are their own masters, which leaves two floats for each element.
  EXPECT_THAT(summary(0.25), testing::HasSubstr("8.00 KiB of the state"));
  EXPECT_THAT(summary(0.3), testing::HasSubstr("16.00 KiB of the state"));
  EXPECT_THAT(summary(0), testing::Not(testing::HasSubstr("offloaded")));
}

TEST(CudaOffload, ACheckpointMovesInAndOutOfHostMemory) {
  const Scratch scratch;
  Model saved = mixed_model();
  FP8Optimizer saver = saved.optimizer({.state = StatePrecision::compact, .offload = 1});
  write_gradients(saved, 1);
  saver.step();
  saver.save(scratch / "run");
  Model loaded = mixed_model();
  FP8Optimizer loader = loaded.optimizer({.state = StatePrecision::compact, .offload = 0.5});
  loader.load(scratch / "run");
  EXPECT_TRUE(snapshot_of(loaded, loader) == snapshot_of(saved, saver));
}

}  // namespace
}  // namespace fp8opt::test
