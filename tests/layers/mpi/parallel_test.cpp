// Column- and row-parallel layers on real MPI ranks, against the whole layer on one.
#include <gmock/gmock.h>

#include "fp8opt/error.h"
#include "tests/comm/support/mpi_world.h"
#include "tests/layers/support/harness.h"

namespace fp8opt::test {
namespace {

constexpr double kFloatError = 1e-5;

// The share of a rank, along rows or columns.
Dense own_rows(const Dense& matrix) {
  const std::int64_t share = matrix.rows / mpi_world()->size();
  return rows_of(matrix, mpi_world()->rank() * share, share);
}

Dense own_cols(const Dense& matrix) { return transpose(own_rows(transpose(matrix))); }

// Inputs and outputs are split alike: x as dx, y as dy, and each parameter as its gradient.
Inputs own_part(const Inputs& whole, const TensorParallel& parallel) {
  const auto tokens = [&](const Dense& matrix) {
    return parallel.sequence_parallel ? own_rows(matrix) : matrix;
  };
  if (parallel.split == Split::row)
    return {own_cols(whole.x), own_cols(whole.weight), whole.bias, tokens(whole.dy)};
  return {tokens(whole.x), own_rows(whole.weight), own_cols(whole.bias), own_cols(whole.dy)};
}

Outputs own_part(const Outputs& whole, const TensorParallel& parallel) {
  const Inputs part = own_part(Inputs{whole.dx, whole.dweight, whole.dbias, whole.y}, parallel);
  return {part.dy, part.x, part.weight, part.bias};
}

class Parallel : public RecipeTest {
 protected:
  // Each rank's share is a whole number of blocks, so that it is rounded as the whole layer is.
  void check(Split split, bool sequence_parallel) {
    const std::int64_t features = 128 * mpi_world()->size();
    const std::int64_t tokens = sequence_parallel ? 20 : 19;
    LinearOptions whole_options = split == Split::row ? options(features, 32) : options(32, features);
    LinearOptions split_options = whole_options;
    split_options.parallel = {split, mpi_world(), sequence_parallel};
    Linear whole(workspace_, whole_options);
    Linear part(workspace_, split_options);

    for (const unsigned pass : {0, 1}) {
      const Inputs inputs =
          random_inputs(tokens, whole_options.in_features, whole_options.out_features, pass);
      const Outputs expected = own_part(run(whole, inputs), split_options.parallel);
      const Outputs actual = run(part, own_part(inputs, split_options.parallel), tokens);
      // A rank's share of a gradient has its own noise, so FP4 agrees only to its rounding there.
      const bool other_noise = recipe().fp4 && split == Split::column;
      expect_near(actual, expected, other_noise ? 0.25 : kFloatError);
      EXPECT_LT(relative_error(actual.y, expected.y), kFloatError);
    }
  }
};

TEST_P(Parallel, ColumnsMatchOneRank) { check(Split::column, false); }
TEST_P(Parallel, ColumnsWithSequenceParallelismMatchOneRank) { check(Split::column, true); }
TEST_P(Parallel, RowsMatchOneRank) { check(Split::row, false); }
TEST_P(Parallel, RowsWithSequenceParallelismMatchOneRank) { check(Split::row, true); }

INSTANTIATE_TEST_SUITE_P(Layers, Parallel, testing::ValuesIn(recipe_cases()),
                         testing::PrintToStringParamName());

TEST(ParallelLayers, GiveEveryRankTheSameSixteenBitSums) {
  const int ranks = mpi_world()->size();
  Linear layer(LayerWorkspace(), {"down", ranks, 2, {}, true, 0, {Split::row, mpi_world()}});
  // In bf16, 256 + 1 is 256, so only an fp32 sum keeps the small terms. One token leaves ranks with no share.
  const DeviceMatrix x({1, 1, mpi_world()->rank() == 0 ? 257.0 : 1.0}), weight({2, 1, 1}),
      y({1, 2}, DType::bf16);
  layer.forward(1, x.view(), {weight.view()}, y.view());
  EXPECT_THAT(y.read().values, testing::Each(256 + ranks));
}

TEST(ParallelLayers, RefuseSizesThatRanksCannotShare) {
  const auto refusal = [](const char* text) {
    return testing::ThrowsMessage<ArgumentError>(testing::HasSubstr(text));
  };
  const TensorParallel parallel{Split::column, mpi_world(), true};
  EXPECT_THAT(([&] {
                Linear(LayerWorkspace(), {"up", 8, 7, {}, true, 0, parallel});
              }),
              refusal("out_features is 7, which"));
  Linear layer(LayerWorkspace(), {"up", 8, 8, {}, true, 0, parallel});
  EXPECT_THAT([&] { layer.forward(7, {}, {}, {}); }, refusal("tokens is 7, which"));
}

}  // namespace
}  // namespace fp8opt::test
