// Random layouts and sharded state against one process that holds the whole model.
#include <gmock/gmock.h>

#include <array>
#include <bit>
#include <numeric>
#include <random>

#include "tests/comm/support/rank_model.h"
#include "tests/comm/support/ranks.h"

namespace fp8opt::test {
namespace {

using testing::Each;

struct Format {
  DType dtype;
  Scaling scaling = Scaling::tensor_pow2;
};

// A whole tensor, and what this rank holds of it.
struct Tensor {
  Spec whole;
  std::optional<Spec> piece;
  bool has_gradient = true;
};

// Every rank draws the same numbers. The world is a grid of data-parallel by model-parallel ranks.
class RandomLayout {
 public:
  RandomLayout(std::uint64_t seed, bool on_blocks) : random_(seed), on_blocks_(on_blocks) {
    do {
      model_ranks_ = 1 + below(rank_count());
    } while (rank_count() % model_ranks_ != 0 || (!on_blocks && model_ranks_ == 1 && rank_count() > 1));
    model_rank = this_rank() % model_ranks_;

    // In turn, so that a few seeds reach them all.
    constexpr std::array kStates{StatePrecision::compact, StatePrecision::fp8, StatePrecision::minimal,
                                 StatePrecision::lean, StatePrecision::fp32};
    config.state = on_blocks ? kStates[seed % kStates.size()] : StatePrecision::fp8;
    config.zero_stage = below(3);
    config.gradient_clipping = pick({0.0, 1.0});
    config.optimizer.weight_decay = 0.1;
    // Fast enough for the weights to outgrow their first scale.
    config.optimizer.lr = on_blocks ? 0.03 : 1e-3;
    bucket_bytes = pick({3000, 1 << 20});

    for (int index = 0; index < 6; ++index) add_dense("w" + std::to_string(index));
    add_experts();
    if (below(2) == 0) reduce_in_the_library();
  }

  Config config;
  std::int64_t bucket_bytes;
  int model_rank;
  bool reduces = false;
  std::vector<Tensor> tensors;

 private:
  int below(int bound) { return static_cast<int>(random_() % bound); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

  Spec random_spec(std::string name, std::vector<std::int64_t> shape) {
    const auto format = pick<Format>({{DType::f32},
                                      {DType::bf16},
                                      {DType::f16},
                                      {DType::e4m3},
                                      {DType::e4m3},
                                      {DType::e4m3, Scaling::tensor},
                                      {DType::e5m2, Scaling::delayed}});
    return {.name = std::move(name),
            .shape = std::move(shape),
            .weight = format.dtype,
            .scaling = format.scaling,
            .grad = pick({DType::f32, DType::bf16, DType::f16, DType::e5m2}),
            .frozen = below(12) == 0};
  }

  void add_dense(const std::string& name) {
    const std::int64_t parts = model_ranks_;
    const std::int64_t unit = on_blocks_ ? 128 : 101;
    switch (below(5)) {
      case 0: return add_whole(name, true);
      case 1: return add_whole(name, below(model_ranks_) == model_rank || model_rank == 0);
      case 2: {
        const std::int64_t rows = 40 / parts;
        return add_split(name, {rows * parts, unit}, {rows, unit}, {.offsets = {rows * model_rank, 0}});
      }
      case 3: {
        const std::int64_t rows = 48 / parts;
        return add_split(name, {rows, unit * parts}, {rows, unit}, {.offsets = {0, unit * model_rank}});
      }
      default: {
        const std::int64_t slice = unit * (48 / parts);
        const std::int64_t tail = below(128);
        return add_split(name, {slice * parts + tail}, {slice + (model_rank == parts - 1 ? tail : 0)},
                         {.flat_offset = slice * model_rank});
      }
    }
  }

  void add_whole(const std::string& name, bool held) {
    const Spec whole = random_spec(name, {1 + below(90), 1 + below(130)});
    tensors.push_back({whole, held ? std::optional(whole) : std::nullopt});
  }

  void add_split(const std::string& name, const std::vector<std::int64_t>& whole_shape,
                 const std::vector<std::int64_t>& shape, Place place) {
    const Spec whole = random_spec(name, whole_shape);
    Spec piece = whole;
    piece.shape = shape;
    place.whole_shape = whole_shape;
    piece.place = std::move(place);
    tensors.push_back({whole, piece});
  }

  // The groups of replicas need not be of one size.
  void add_experts() {
    expert_ranks_ = 1 + below(rank_count() / model_ranks_);
    const int stage = below(model_ranks_);
    Spec spec = random_spec("ffn", {33, 130});
    for (spec.expert = 0; spec.expert < 4; ++spec.expert) {
      const bool held =
          model_rank == stage && spec.expert % expert_ranks_ == this_rank() / model_ranks_ % expert_ranks_;
      tensors.push_back({spec, held ? std::optional(spec) : std::nullopt});
    }
  }

  // One replica has the whole gradient, so the mean is exact if the ranks count to a power of two.
  void reduce_in_the_library() {
    const int data_ranks = rank_count() / model_ranks_;
    reduces = std::has_single_bit(static_cast<unsigned>(data_ranks));
    if (!reduces) return;
    config.communication_dtype = DType::f32;
    for (Tensor& tensor : tensors) {
      const std::int64_t source =
          tensor.whole.expert < 0 ? below(data_ranks) : tensor.whole.expert % expert_ranks_;
      tensor.has_gradient = source == this_rank() / model_ranks_;
    }
  }

  std::mt19937_64 random_;
  bool on_blocks_;
  int model_ranks_;
  int expert_ranks_ = 1;
};

// The same steps on the ranks and, on the CPU, in one process.
class Twins {
 public:
  Twins(std::vector<Tensor> all, const Config& config, const Context& context)
      : tensors(std::move(all)), spread(context), alone(Context{.threads = 1}) {
    for (const Tensor& tensor : tensors) {
      initial.push_back(gaussian(tensor.whole.size(), initial.size(), 0.02F));
      alone.add(tensor.whole, initial.back());
      piece_index.push_back(tensor.piece ? spread.add(*tensor.piece, tensor.piece->piece_of(initial.back()))
                                         : -1);
    }
    spread_optimizer.emplace(spread.optimizer(config));
    alone_optimizer.emplace(alone.optimizer(config));
    if (context.reduce_gradients) {
      spread_optimizer->set_loss_scale(1 / static_cast<float>(context.data_parallel->size()));
    }
  }

  // Returns the norm on the ranks over the norm in one process.
  double step(int number) {
    for (int index = 0; index < std::ssize(tensors); ++index) {
      const Tensor& tensor = tensors[index];
      const std::vector<float> gradient = gaussian(tensor.whole.size(), 100 * number + index);
      const bool absent = (number + index) % 5 == 0;
      give(alone, *alone_optimizer, index, gradient, absent);
      if (tensor.piece)
        give(spread, *spread_optimizer, piece_index[index], tensor.piece->piece_of(gradient),
             absent || !tensor.has_gradient);
    }
    spread_optimizer->step();
    alone_optimizer->step();
    return spread_optimizer->last_step().grad_norm / alone_optimizer->last_step().grad_norm;
  }

  void expect_same_bits() const {
    for (int index = 0; index < std::ssize(tensors); ++index) {
      if (!tensors[index].piece) continue;
      const Spec& piece = *tensors[index].piece;
      SCOPED_TRACE(piece.name);
      EXPECT_EQ(spread.weight(piece_index[index]), piece.piece_of(alone.weight(index)));
      EXPECT_EQ(spread_optimizer->read_master(piece.name, piece.expert),
                piece.piece_of(alone_optimizer->read_master(piece.name, piece.expert)));
      if (piece.frozen) continue;
      EXPECT_EQ(spread_optimizer->read_slot(piece.name, "v", piece.expert),
                piece.piece_of(alone_optimizer->read_slot(piece.name, "v", piece.expert)));
      if (!piece.transposed) continue;
      const std::vector<std::int64_t> shape = piece.transposed_shape();
      EXPECT_EQ(spread.read(spread.parameters[piece_index[index]].transposed, shape),
                alone.read(alone.parameters[index].transposed, shape));
    }
  }

  // Of the displacement of this rank's masters.
  double error() const {
    std::vector<float> start;
    std::vector<float> actual;
    std::vector<float> expected;
    const auto append = [](std::vector<float>& all, const std::vector<float>& more) {
      all.insert(all.end(), more.begin(), more.end());
    };
    for (int index = 0; index < std::ssize(tensors); ++index) {
      if (!tensors[index].piece) continue;
      const Spec& piece = *tensors[index].piece;
      append(start, piece.piece_of(initial[index]));
      append(actual, spread_optimizer->read_master(piece.name, piece.expert));
      append(expected, piece.piece_of(alone_optimizer->read_master(piece.name, piece.expert)));
    }
    return displacement_error(start, actual, expected);
  }

  std::vector<Tensor> tensors;
  RankModel spread;
  RankModel alone;
  std::vector<std::vector<float>> initial;
  std::vector<int> piece_index;
  std::optional<FP8Optimizer> spread_optimizer;
  std::optional<FP8Optimizer> alone_optimizer;

 private:
  static void give(RankModel& model, FP8Optimizer& optimizer, int index, const std::vector<float>& gradient,
                   bool absent) {
    const Parameter& parameter = model.parameters[index];
    model.write_gradient(index, gradient);
    optimizer.set_grad(parameter.name, absent ? TensorView() : parameter.grad, parameter.expert);
  }
};

Twins twins_of(const RandomLayout& layout) {
  Context context = world_context();
  context.data_parallel = split_world(layout.model_rank);
  context.bucket_bytes = layout.bucket_bytes;
  context.reduce_gradients = layout.reduces;
  return {layout.tensors, layout.config, context};
}

// Each number of ranks draws its own layouts. A GPU may be an emulated one, which is slow.
std::vector<std::uint64_t> seeds(int count) {
  if (world_context().backend != Backend::cpu) count = (count + 3) / 4;
  std::vector<std::uint64_t> all(count);
  std::iota(all.begin(), all.end(), 1000 * rank_count());
  return all;
}

RANK_TEST(RandomLayouts, GiveTheBitsOfOneProcessWhenSplitOnBlocks) {
  for (const std::uint64_t seed : seeds(12)) {
    SCOPED_TRACE(seed);
    Twins twins = twins_of(RandomLayout(seed, true));
    twins.expect_same_bits();
    for (int step = 1; step <= 4; ++step) EXPECT_EQ(twins.step(step), 1);
    twins.expect_same_bits();
  }
}

RANK_TEST(RandomLayouts, AgreeWithinRoundingWhenSplitAnywhere) {
  for (const std::uint64_t seed : seeds(3)) {
    SCOPED_TRACE(seed);
    Twins twins = twins_of(RandomLayout(seed, false));
    for (int step = 1; step <= 4; ++step) EXPECT_NEAR(twins.step(step), 1, 1e-6);
    EXPECT_LT(twins.error(), 0.10);
  }
}

class ShardedState : public RankTest {
 protected:
  ShardedState() {
    context.data_parallel = std::exchange(context.world, nullptr);
    config.zero_stage = 1;
  }

  Twins replicate(const std::vector<Spec>& specs) const {
    std::vector<Tensor> tensors;
    tensors.reserve(specs.size());
    for (const Spec& spec : specs) tensors.push_back({spec, spec});
    return {tensors, config, context};
  }

  Context context = world_context();
  Config config;
};

RANK_TEST_F(ShardedState, IsKeptOnce) {
  const Twins twins = replicate({{.name = "a", .shape = {96, 128}, .weight = DType::e4m3},
                                 {.name = "b", .shape = {24, 256}, .weight = DType::bf16}});
  EXPECT_EQ(twins.spread_optimizer->state_bytes() * rank_count(), twins.alone_optimizer->state_bytes());
}

RANK_TEST_F(ShardedState, GathersBlockScalesAndTransposedCopies) {
  const Format formats[] = {{DType::bf16},
                            {DType::e4m3},
                            {DType::e4m3, Scaling::block_1x128},
                            {DType::e4m3, Scaling::block_128x128},
                            {DType::e4m3, Scaling::mxfp8},
                            {DType::e2m1, Scaling::nvfp4_16x16}};
  context.bucket_bytes = 10000;
  for (const auto [dtype, scaling] : formats) {
    SCOPED_TRACE(detail::name_of(scaling));
    std::vector<Spec> specs = {{.name = "ragged", .shape = {300, 70}, .transposed = true},
                               {.name = "plain", .shape = {130, 160}}};
    if (scaling == Scaling::mxfp8)
      specs.push_back({.name = "stack", .shape = {3, 256, 64}, .transposed = true});
    for (Spec& spec : specs) {
      spec.weight = dtype;
      spec.scaling = scaling;
    }
    Twins twins = replicate(specs);
    EXPECT_EQ(twins.step(1), 1);
    twins.expect_same_bits();
  }
}

RANK_TEST_F(ShardedState, FollowsWeightsThatTheLoopReplaces) {
  config = sgd(1);
  config.zero_stage = 1;
  RankModel model(context);
  model.add({"w"}, {}, std::vector<float>(1000, 5));
  FP8Optimizer optimizer = model.optimizer(config);
  const Parameter& parameter = model.parameters[0];
  detail::make_device(context)->copy(parameter.weight.data, parameter.grad.data, 1000 * sizeof(float));
  optimizer.refresh_masters();
  EXPECT_THAT(optimizer.read_master("w"), Each(5));
}

// It needs the whole tensor: it moves every element by the sum of the gradient.
class SumDescent : public Optimizer {
  std::string name() const override { return "sum_descent"; }
  void step(const std::vector<OptimizerTensor>& tensors, const Context& /*context*/) override {
    for (const OptimizerTensor& tensor : tensors) {
      const float sum = std::accumulate(tensor.grad, tensor.grad + tensor.size, 0.0F);
      for (std::int64_t i = 0; i < tensor.size; ++i) tensor.master[i] -= sum;
    }
  }
};

RANK_TEST_F(ShardedState, LeavesAnOptimizerSubclassWholeTensors) {
  if (context.backend != Backend::cpu) GTEST_SKIP() << "the subclass runs on the host";
  context.reduce_gradients = true;
  RankModel model(context);
  model.add({"w"}, {}, std::vector<float>(1000, static_cast<float>(2 * this_rank() + 1)));
  FP8Optimizer optimizer(model.parameters, config, std::make_shared<SumDescent>(), context);
  optimizer.step();
  EXPECT_THAT(model.weight(0), Each(-1000 * rank_count()));
}

}  // namespace
}  // namespace fp8opt::test
