// Muon and subclasses over ranks, against one process that holds the whole model.
#include <gmock/gmock.h>

#include "comm/host_collectives.h"
#include "tests/checkpoint/scratch.h"
#include "tests/comm/support/rank_model.h"
#include "tests/comm/support/ranks.h"
#include "tests/support/errors.h"
#include "tests/support/host_momentum.h"
#include "tests/support/products.h"

namespace fp8opt::test {
namespace {

// Its last bits depend on the count of the batch, as a vendor's may.
class CountingProducts final : public MatrixProducts {
 public:
  explicit CountingProducts(const Context& context) : plain_(with_products(context).products) {}

  void multiply(const Product& product, void* stream) override {
    Product skewed = product;
    skewed.alpha *= 1 + 1e-6F * static_cast<float>(product.count);
    plain_->multiply(skewed, stream);
    work += product.count * product.rows * product.cols * product.depth;
  }

  std::int64_t work = 0;

 private:
  std::shared_ptr<MatrixProducts> plain_;
};

detail::HostCollectives muon_world() {
  const Context context = world_context();
  return {context.world, detail::make_device(context), context.stream};
}

// Values and gradients depend on the name and the step alone.
struct MuonRun {
  MuonRun(Context context, std::vector<Spec> pieces, const Config& config)
      : specs(std::move(pieces)),
        products(std::make_shared<CountingProducts>(context)),
        model(std::move(context)) {
    model.context.products = products;
    for (const Spec& spec : specs) model.add(spec, values_of(spec, 0));
    optimizer.emplace(model.optimizer(config));
  }

  // Few bits, so that the mean of equal gradients is exact.
  static std::vector<float> values_of(const Spec& spec, std::int64_t step) {
    const std::int64_t size =
        detail::element_count(spec.place.whole_shape.empty() ? spec.shape : spec.place.whole_shape, "it");
    std::vector<float> values =
        gaussian(size, std::hash<std::string>()(spec.name) + 100 * spec.expert + step);
    for (float& value : values) value = std::round(value * 64) / 2048;
    return spec.piece_of(values);
  }

  void train(int steps) {
    for (int done = 0; done < steps; ++done) {
      const std::int64_t step = optimizer->counts().applied + 1;
      for (int index = static_cast<int>(specs.size()); index-- > 0;) {
        model.write_gradient(index, values_of(specs[index], step));
        if (optimizer->config().gradients != GradientMode::held) continue;
        optimizer->take_grad(specs[index].name, model.parameters[index].grad, specs[index].expert);
      }
      optimizer->step();
    }
  }

  void expect_pieces_of(const MuonRun& whole) const {
    for (int index = 0; index < std::ssize(specs); ++index) {
      const Spec& spec = specs[index];
      EXPECT_TRUE(model.weight(index) == spec.piece_of(whole.model.weight(index))) << spec.name;
      EXPECT_TRUE(optimizer->read_master(spec.name) == spec.piece_of(whole.optimizer->read_master(spec.name)))
          << spec.name;
      for (const char* slot : {"m", "weight_average"}) {
        EXPECT_TRUE(optimizer->read_slot(spec.name, slot) ==
                    spec.piece_of(whole.optimizer->read_slot(spec.name, slot)))
            << spec.name << ' ' << slot;
      }
    }
    EXPECT_EQ(optimizer->last_step().tensor_norms.size(), specs.size());
  }

  std::vector<Spec> specs;
  std::shared_ptr<CountingProducts> products;
  RankModel model;
  std::optional<FP8Optimizer> optimizer;
};

Context context_of_one() {
  Context context = world_context();
  context.world = nullptr;
  return context;
}

Context context_of_replicas(const std::shared_ptr<Communicator>& ranks = world_context().world) {
  Context context = world_context();
  context.world = context.data_parallel = ranks;
  return context;
}

Config ranks_muon_config(StatePrecision state, int zero_stage) {
  Config config{.optimizer = {{.lr = 0.02, .weight_decay = 0.1}, OptimizerType::muon},
                .state = state,
                .zero_stage = zero_stage,
                .muon = {.steps = 3},
                .weight_average = 0.5,
                .tensor_norm_history = 1};
  config.groups = {{.name = "qkv", .patterns = {"qkv"}, .split = {8, 4, 4}},
                   {.name = "own", .optimizer = std::make_shared<HostMomentum>(true), .patterns = {"own.*"}}};
  return config;
}

std::vector<Spec> replicated_specs() {
  return {{.name = "wte", .shape = {90, 64}, .weight = DType::bf16},
          {.name = "up.0", .shape = {16, 300}, .weight = DType::e4m3},
          {.name = "up.1", .shape = {16, 300}, .weight = DType::e4m3},
          {.name = "bias", .shape = {300}},
          {.name = "up.2", .shape = {16, 300}, .weight = DType::e4m3},
          {.name = "qkv", .shape = {48, 96}, .weight = DType::bf16},
          {.name = "own.0", .shape = {4200}, .weight = DType::bf16},
          {.name = "own.1", .shape = {70, 70}, .weight = DType::bf16},
          {.name = "own.2", .shape = {4300}, .weight = DType::bf16},
          {.name = "stack", .shape = {7, 24, 40}, .weight = DType::bf16},
          {.name = "blocks",
           .shape = {2, 32, 128},
           .weight = DType::e4m3,
           .scaling = Scaling::mxfp8,
           .transposed = true}};
}

RANK_TEST(MuonOverRanks, ShardsGiveTheBitsOfOneProcess) {
  Config config = ranks_muon_config(StatePrecision::compact, 0);
  config.gradient_clipping = 1;
  MuonRun alone(context_of_one(), replicated_specs(), config);
  alone.train(2);
  for (const auto& [stage, reduces, mode] : {std::tuple{0, false, GradientMode::borrowed},
                                             {1, false, GradientMode::borrowed},
                                             {2, true, GradientMode::borrowed},
                                             {2, true, GradientMode::held}}) {
    Context context = context_of_replicas();
    context.reduce_gradients = reduces;
    context.bucket_bytes = 30000;
    config.zero_stage = stage;
    config.gradients = mode;
    config.held_dtype = DType::f32;
    MuonRun run(context, replicated_specs(), config);
    run.train(2);
    run.expect_pieces_of(alone);
    EXPECT_EQ(run.optimizer->last_step().tensor_norms, alone.optimizer->last_step().tensor_norms);
    const auto bytes =
        static_cast<std::int64_t>(muon_world().sum({std::uint64_t(run.optimizer->state_bytes())})[0]);
    EXPECT_EQ(bytes, alone.optimizer->state_bytes() * (stage == 0 ? rank_count() : 1));
  }
}

// The stack has half of the elements and a seventeenth of the cost, so equal shards would leave ranks idle.
RANK_TEST(MuonOverRanks, TheWorkIsBalancedByCost) {
  if (world_context().backend != Backend::cpu) GTEST_SKIP() << "a GPU's batch is larger than this model";
  std::vector<Spec> specs{{.name = "thin", .shape = {32 * rank_count(), 2, 1024}}};
  for (int rank = 0; rank < rank_count(); ++rank)
    specs.push_back({.name = "w" + std::to_string(rank), .shape = {32, 2048}});
  Config config = ranks_muon_config(StatePrecision::fp32, 1);
  config.muon.steps = 1;
  MuonRun run(context_of_replicas(), specs, config);
  run.train(1);
  const auto total = static_cast<double>(muon_world().sum({std::uint64_t(run.products->work)})[0]);
  EXPECT_LT(static_cast<double>(run.products->work), 1.5 * total / rank_count());
}

// With one owner for each bucket, the buckets would take memory in proportion to the number of ranks.
RANK_TEST(MuonOverRanks, HeldGradientsTravelAsAdamWsDo) {
  Context context = context_of_replicas();
  context.reduce_gradients = true;
  context.bucket_bytes = 20000;
  std::vector<Spec> specs(4, {.shape = {16, 512}});
  for (std::size_t index = 0; index < specs.size(); ++index) specs[index].name = std::to_string(index);
  Config config{.zero_stage = 2, .gradients = GradientMode::held};
  const MuonRun adamw(context, specs, config);
  config.optimizer.type = OptimizerType::muon;
  const MuonRun muon(context, specs, config);
  EXPECT_EQ(muon.optimizer->gradient_bytes(), adamw.optimizer->gradient_bytes());
}

// The world is a grid of data-parallel by model-parallel ranks.
std::vector<Spec> split_specs(std::int64_t parts, std::int64_t part, bool whole) {
  std::vector<Spec> specs;
  const auto add = [&](Spec spec, std::size_t dimension) {
    const std::vector<std::int64_t> shape = spec.shape;
    const std::int64_t share = detail::ceil_div(shape[dimension], parts);
    if (!whole) {
      spec.place = {shape, std::vector<std::int64_t>(shape.size())};
      spec.place.offsets[dimension] = std::min(share * part, shape[dimension]);
      spec.shape[dimension] = std::min(share, shape[dimension] - spec.place.offsets[dimension]);
    }
    specs.push_back(spec);
  };
  for (const char* name : {"rows.0", "rows.1", "rows.2"})
    add({.name = name, .shape = {37, 21}, .weight = DType::e4m3}, 0);
  add({.name = "columns", .shape = {12, 50}, .weight = DType::bf16}, 1);
  add({.name = "few rows", .shape = {2, 30}}, 0);
  add({.name = "qkv", .shape = {48, 20}}, 0);
  add({.name = "experts", .shape = {9, 8, 16}}, 0);
  add({.name = "split experts", .shape = {5, 16, 16 * parts}}, 2);
  add({.name = "odd experts", .shape = {3, 5 * parts, 7}}, 1);
  specs.push_back({.name = "flat", .shape = {3, 10, 8 * parts}});
  if (!whole) specs.back() = {.name = "flat", .shape = {240}, .place = {specs.back().shape, {}, 240 * part}};
  specs.push_back({.name = "unsplit", .shape = {9, 14}});
  return specs;
}

RANK_TEST(MuonOverRanks, ASplitMatrixIsOrthogonalizedWhole) {
  for (int parts = 2; parts <= rank_count(); ++parts) {
    if (rank_count() % parts != 0) continue;
    MuonRun alone(context_of_one(), split_specs(parts, 0, true), ranks_muon_config(StatePrecision::fp32, 0));
    alone.train(2);
    for (const int stage : {0, 1}) {
      Context context = world_context();
      context.data_parallel = split_world(this_rank() % parts);
      MuonRun run(context, split_specs(parts, this_rank() % parts, false),
                  ranks_muon_config(StatePrecision::fp32, stage));
      run.train(2);
      run.expect_pieces_of(alone);
    }
  }
}

struct MuonOnThree : RankTest {
  static constexpr int kFewestRanks = 3;
};

RANK_TEST_F(MuonOnThree, ResumesOnTwoWithTheBitsOfOneProcess) {
  Config config = ranks_muon_config(StatePrecision::compact, 1);
  MuonRun alone(context_of_one(), replicated_specs(), config);
  alone.train(3);
  const Scratch scratch;
  const std::string path = muon_world().broadcast(scratch / "run");
  for (const int ranks : {3, 2}) {
    const std::shared_ptr<Communicator> some = split_world(this_rank() < ranks ? 0 : 1);
    if (this_rank() < ranks) {
      MuonRun run(context_of_replicas(some), replicated_specs(), config);
      if (ranks == 2) run.optimizer->load(path);
      run.train(ranks - 1);
      if (ranks == 3) run.optimizer->save(path);
      if (ranks == 2) run.expect_pieces_of(alone);
    }
    muon_world().barrier();
  }
}

RANK_TEST_F(MuonOnThree, RefusesPiecesWithUnequalCountsOfReplicas) {
  const Spec half{.name = "w", .shape = {4, 8}, .place = {{8, 8}, {this_rank() == 0 ? 0 : 4, 0}}};
  EXPECT_TRUE(
      throws_naming([&] { MuonRun(world_context(), {half}, ranks_muon_config(StatePrecision::fp32, 0)); },
                    {"whole matrices", "'w'", "same number of replicas"}));
}

RANK_TEST(ReportedLoss, IsTheMeanOverTheRanksThatHaveOne) {
  MuonRun run(context_of_replicas(), {{.name = "w", .shape = {4}}}, {});
  if (this_rank() != 1) run.optimizer->report_loss(this_rank() == 0 ? 3.0F : 1.0F);
  run.train(1);
  const int reporting = std::max(rank_count() - 1, 1);
  EXPECT_EQ(run.optimizer->last_step().loss, (2.0 + reporting) / reporting);
}

}  // namespace
}  // namespace fp8opt::test
