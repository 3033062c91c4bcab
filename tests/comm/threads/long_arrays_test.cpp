// The kernels that pack, average and gather, on more elements than their grids hold at once.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "tests/comm/support/rank_model.h"
#include "tests/comm/support/ranks.h"

namespace fp8opt::test {
namespace {

// Every wire holds these whole numbers exactly, and fp32 their sums.
float gradient_of(int rank, std::int64_t index) {
  return static_cast<float>(detail::mix64(index * 1024 + rank) % 16);
}

void expect_exact_mean(int zero_stage, DType wire) {
  Context context = world_context();
  context.data_parallel = context.world;
  context.reduce_gradients = true;
  const int ranks = rank_count();
  const int rank = this_rank();
  // A rank's share alone outnumbers 8 blocks on each multiprocessor, of 128 threads with 16 elements.
  const std::int64_t blocks = detail::CudaStream(context).grid_for(std::numeric_limits<int>::max(), 8);
  std::vector<float> gradient(blocks * 128 * 16 * ranks + 77);
  std::vector<float> expected(gradient.size());
  for (std::int64_t i = 0; i < std::ssize(gradient); ++i) {
    gradient[i] = gradient_of(rank, i);
    for (int other = 0; other < ranks; ++other) expected[i] -= gradient_of(other, i);
    expected[i] /= static_cast<float>(ranks);
  }

  RankModel model(context);
  model.add({"w"}, {}, gradient);
  Config config = sgd(1);
  config.state = StatePrecision::fp32;
  config.zero_stage = zero_stage;
  config.communication_dtype = wire;
  FP8Optimizer optimizer = model.optimizer(config);
  optimizer.step();
  const std::vector<float> weight = model.weight(0);
  const auto first_wrong = std::ranges::mismatch(weight, expected).in1 - weight.begin();
  EXPECT_EQ(first_wrong, std::ssize(expected));
}

RANK_TEST(LongArrays, AreReducedExactly) { expect_exact_mean(0, DType::f32); }
RANK_TEST(LongArrays, AreReducedInFp8AndGatheredExactly) { expect_exact_mean(2, DType::e4m3); }

}  // namespace
}  // namespace fp8opt::test
