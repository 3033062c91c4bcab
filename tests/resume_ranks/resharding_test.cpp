// Checkpoints over four ranks, and subsets of them.
#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <thread>

#include "base/text.h"
#include "comm/host_collectives.h"
#include "tests/checkpoint/sample.h"
#include "tests/checkpoint/scratch.h"
#include "tests/comm/support/rank_model.h"
#include "tests/comm/support/ranks.h"
#include "tests/support/errors.h"
#include "tests/tools/run_cli.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

detail::HostCollectives everyone() {
  const Context context = world_context();
  return {context.world, detail::make_device(context), context.stream};
}

// Runs the body on the first `count` ranks, which are data-parallel replicas if `replicated`.
void on_ranks(int count, bool replicated, const std::function<void(const Context&)>& body) {
  const auto group = split_world(this_rank() < count ? 0 : 1);
  Context context = world_context();
  context.world = group;
  if (replicated) context.data_parallel = group;
  if (this_rank() < count) body(context);
  everyone().barrier();
}

std::uint64_t seed_of(const Spec& spec) { return std::hash<std::string>()(spec.name) + 1000 * spec.expert; }

std::vector<float> whole_values(const Spec& spec, std::int64_t step) {
  const std::int64_t size =
      spec.place.whole_shape.empty() ? spec.size() : detail::element_count(spec.place.whole_shape, "it");
  return gaussian(size, seed_of(spec) + step, 0.02);
}

// A rank's parameters and their optimizer. Values and gradients depend on the name and the step alone.
struct Trainer {
  Trainer(const Context& context, std::vector<Spec> parameters, const Config& config,
          const std::string& resume = "")
      : specs(std::move(parameters)), model(context) {
    for (const Spec& spec : specs)
      model.add(spec, spec.piece_of(whole_values(spec, resume.empty() ? 0 : -1)));
    optimizer.emplace(model.optimizer(config));
    if (!resume.empty()) optimizer->load(resume);
  }

  void train_until(std::int64_t last) {
    for (std::int64_t step = optimizer->counts().applied + 1; step <= last; ++step) {
      for (int index = 0; index < std::ssize(specs); ++index) {
        if (!specs[index].frozen)
          model.write_gradient(index, specs[index].piece_of(whole_values(specs[index], step)));
      }
      optimizer->step();
    }
  }

  // The weight, the master and both moments.
  std::vector<std::vector<float>> state_of(int index) const {
    const Spec& spec = specs[index];
    if (spec.frozen) return {model.weight(index)};
    return {model.weight(index), optimizer->read_master(spec.name, spec.expert),
            optimizer->read_slot(spec.name, "m", spec.expert),
            optimizer->read_slot(spec.name, "v", spec.expert)};
  }

  std::vector<Spec> specs;
  RankModel model;
  std::optional<FP8Optimizer> optimizer;
};

// The dense tensors come first, and the experts are dealt out to the ranks.
std::vector<Spec> moe_specs(int rank, int ranks) {
  std::vector<Spec> specs{
      {.name = "matrix", .shape = {90, 100}, .weight = DType::e4m3},
      {.name = "delayed", .shape = {45, 100}, .weight = DType::e4m3, .scaling = Scaling::delayed},
      {.name = "wide", .shape = {5000}, .weight = DType::bf16},
      {.name = "frozen",
       .shape = {130, 200},
       .weight = DType::e4m3,
       .scaling = Scaling::block_128x128,
       .frozen = true},
      {"five", {5}},
      {"seven", {7}},
      {"one", {1}}};
  for (int expert = rank; expert < 5; expert += ranks) {
    specs.push_back({.name = "expert", .shape = {64, 70}, .expert = expert, .weight = DType::e4m3});
  }
  return specs;
}

class ManyRanks : public RankTest {
 public:
  static constexpr int kFewestRanks = 4;

 protected:
  ManyRanks() {
    if (this_rank() == 0) scratch_.emplace();
    path_ = everyone().broadcast(scratch_ ? *scratch_ / "c" : "");
  }
  ~ManyRanks() { everyone().barrier(); }

  detail::Manifest manifest() const { return read_manifest(path_); }

  std::optional<Scratch> scratch_;
  std::string path_;
};

RANK_TEST_F(ManyRanks, FourThenThreeThenOneEqualsAnUnbrokenRun) {
  for (const StatePrecision state :
       {StatePrecision::fp8, StatePrecision::lean, StatePrecision::minimal, StatePrecision::compact}) {
    Config config{.gradient_clipping = 1, .state = state};
    Trainer unbroken({.threads = 1}, moe_specs(0, 1), config);
    std::int64_t step = 0;
    for (const int ranks : {4, 3, 1}) {
      config.zero_stage = state == StatePrecision::lean && ranks == 3 ? 0 : 1;
      unbroken.train_until(step + 2);
      on_ranks(ranks, true, [&](const Context& context) {
        Trainer run(context, moe_specs(this_rank(), ranks), config, step == 0 ? "" : path_);
        run.train_until(step + 2);
        for (int index = 0; index < std::ssize(run.specs); ++index) {
          const std::int64_t expert = run.specs[index].expert;
          EXPECT_TRUE(run.state_of(index) == unbroken.state_of(expert < 0 ? index : 7 + expert))
              << run.specs[index].name << " on " << ranks;
        }
        EXPECT_EQ(run.optimizer->last_step().grad_norm, unbroken.optimizer->last_step().grad_norm);
        run.optimizer->save(path_, {.background = ranks == 3});
        run.optimizer->wait_for_save();
      });
      step += 2;
    }
  }
}

// Each rank registers its own slices of sizes 5, 7 and 1, as a loop that shards for itself does.
std::vector<Spec> slices(int rank, int ranks) {
  std::vector<Spec> specs;
  for (const std::int64_t size : {5, 7, 1}) {
    const std::int64_t begin = size * rank / ranks;
    specs.push_back({std::to_string(size), {size * (rank + 1) / ranks - begin}, -1, {{size}, {}, begin}});
  }
  return specs;
}

void expect_pieces_of(const Trainer& whole, const Trainer& split) {
  for (int index = 0; index < std::ssize(split.specs); ++index) {
    const auto expected = whole.state_of(index);
    const auto actual = split.state_of(index);
    for (std::size_t role = 0; role < actual.size(); ++role)
      EXPECT_EQ(actual[role], split.specs[index].piece_of(expected[role]));
  }
}

RANK_TEST_F(ManyRanks, OddSlicesOnTwoThenThreeThenOneAreIdentical) {
  Trainer unbroken({.threads = 1}, slices(0, 1), {});
  std::int64_t step = 0;
  for (const int ranks : {2, 3, 1}) {
    unbroken.train_until(++step);
    on_ranks(ranks, false, [&](const Context& context) {
      Trainer run(context, slices(this_rank(), ranks), {}, step == 1 ? "" : path_);
      run.train_until(step);
      expect_pieces_of(unbroken, run);
      run.optimizer->save(path_);
    });
  }
}

// Frozen weights with blocks of each kind grow beside it.
std::vector<Spec> embedding_specs(std::int64_t rows) {
  return {
      {.name = "wte", .shape = {rows, 100}, .weight = DType::e4m3},
      {.name = "mx", .shape = {rows, 96}, .weight = DType::e4m3, .scaling = Scaling::mxfp8, .frozen = true},
      {.name = "squares",
       .shape = {rows, 200},
       .weight = DType::e4m3,
       .scaling = Scaling::block_128x128,
       .frozen = true},
      {.name = "fp4",
       .shape = {rows, 32},
       .weight = DType::e2m1,
       .scaling = Scaling::nvfp4_1x16,
       .frozen = true}};
}

RANK_TEST_F(ManyRanks, ShardedStateGrowsAsOnOneRank) {
  for (const StatePrecision state : {StatePrecision::fp8, StatePrecision::minimal, StatePrecision::compact}) {
    const Config config{.state = state, .zero_stage = 1, .weight_average = 0.5};
    on_ranks(3, true, [&](const Context& context) {
      Trainer small(context, embedding_specs(133), config);
      small.train_until(2);
      small.optimizer->save(path_);
    });
    const Trainer saved({.threads = 1}, embedding_specs(133), config, path_);
    Trainer alone({.threads = 1}, embedding_specs(301), config);
    const Trainer fresh({.threads = 1}, embedding_specs(301), config);
    alone.optimizer->load(path_, {.grow_rows = true});
    for (int index = 1; index < 4; ++index) {
      const std::int64_t columns = alone.specs[index].shape[1];
      const std::vector<float> weight = alone.model.weight(index);
      const std::vector<float> first = fresh.model.weight(index);
      // The first 128 rows share no block with new ones, nor the last ones with old ones.
      EXPECT_TRUE(
          std::equal(weight.begin(), weight.begin() + 128 * columns, saved.model.weight(index).begin()));
      const auto from = 256 * columns;
      EXPECT_LT(
          displacement_error(std::vector<float>(weight.size() - from), {weight.begin() + from, weight.end()},
                             {first.begin() + from, first.end()}),
          0x1p-4);
    }
    alone.train_until(4);
    on_ranks(4, true, [&](const Context& context) {
      Trainer large(context, embedding_specs(301), config);
      EXPECT_EQ(large.optimizer->load(path_, {.grow_rows = true}).grown.size(), 4);
      large.train_until(4);
      for (int index = 0; index < 4; ++index) EXPECT_TRUE(large.state_of(index) == alone.state_of(index));
      EXPECT_TRUE(large.optimizer->read_slot("wte", "weight_average") ==
                  alone.optimizer->read_slot("wte", "weight_average"));
    });
  }
}

// The new rows are far larger than the old, and by rows the first rank has none of them.
RANK_TEST_F(ManyRanks, TensorPiecesGrowWithOneScale) {
  const auto box = [](std::int64_t rows, std::vector<std::int64_t> shape, std::vector<std::int64_t> offsets) {
    return Spec{"w", std::move(shape), -1, {{rows, 96}, std::move(offsets)}, DType::e4m3};
  };
  for (const StatePrecision state : {StatePrecision::fp32, StatePrecision::minimal}) {
    const Config config{.state = state};
    on_ranks(2, false, [&](const Context& context) {
      Trainer small(context, {box(90, {90, 48}, {0, 48 * this_rank()})}, config);
      small.train_until(2);
      small.optimizer->save(path_);
    });
    const auto grow = [&](const Context& context, const Spec& spec) {
      RankModel model(context);
      model.add(spec, spec.piece_of(gaussian(std::int64_t{150} * 96, 3)));
      const FP8Optimizer optimizer({path_, {.grow_rows = true}}, model.parameters, config, context);
      return std::vector{model.weight(0), optimizer.read_master("w"), optimizer.read_slot("w", "m")};
    };
    const auto whole = grow({.threads = 1}, {.name = "w", .shape = {150, 96}, .weight = DType::e4m3});
    EXPECT_GT(std::ranges::max(whole[0]), 2);
    for (const auto& [ranks, spec] : {std::pair{3, box(150, {50, 96}, {50 * this_rank(), 0})},
                                      {2, box(150, {150, 48}, {0, 48 * this_rank()})}}) {
      const Spec piece = spec;
      on_ranks(ranks, false, [&](const Context& context) {
        const auto own = grow(context, piece);
        // Compressed moments have other blocks in each cut.
        for (int role = 0; role < (state == StatePrecision::fp32 ? 3 : 2); ++role)
          EXPECT_TRUE(own[role] == piece.piece_of(whole[role])) << role;
      });
    }
  }
}

RANK_TEST_F(ManyRanks, AllHaveToAskForGrowth) {
  on_ranks(2, true, [&](const Context& context) {
    Trainer run(context, {{"w", {5}}}, {});
    run.optimizer->save(path_);
    EXPECT_TRUE(throws_naming([&] { run.optimizer->load(path_, {.grow_rows = this_rank() == 1}); },
                              {"grow_rows, and rank 0 with"}));
  });
}

RANK_TEST_F(ManyRanks, AnotherTensorSplitIsWithinOneRoundingAndMergesAlike) {
  const auto box = [](std::vector<std::int64_t> shape, std::vector<std::int64_t> offsets) {
    return std::vector<Spec>{{"w", std::move(shape), -1, {{90, 100}, std::move(offsets)}, DType::e4m3}};
  };
  on_ranks(4, false, [&](const Context& context) {
    Trainer columns(context, box({90, 25}, {0, 25 * this_rank()}), {});
    columns.train_until(2);
    columns.optimizer->save(path_);
    const Trainer same(context, columns.specs, {}, path_);
    EXPECT_TRUE(same.state_of(0) == columns.state_of(0));
    const Trainer exact({.threads = 1}, {{"w", {90, 100}}}, {.state = StatePrecision::fp32}, path_);
    for (int role = 1; role < 4; ++role)
      EXPECT_EQ(columns.specs[0].piece_of(exact.state_of(0)[role]), columns.state_of(0)[role]);
  });
  const Trainer exact({.threads = 1}, {{"w", {90, 100}}}, {.state = StatePrecision::fp32}, path_);
  on_ranks(3, false, [&](const Context& context) {
    const Trainer rows(context, box({30, 100}, {30 * this_rank(), 0}), {}, path_);
    for (const auto& [role, relative, absolute] :
         {std::tuple{1, 0x1p-11, 1e-12}, {2, 0x1p-4, 0x1p-24}, {3, 0x1p-11, 1e-15}}) {
      const std::vector<float> expected = rows.specs[0].piece_of(exact.state_of(0)[role]);
      const std::vector<float> actual = rows.state_of(0)[role];
      std::size_t close = 0;
      for (std::size_t i = 0; i < actual.size(); ++i) {
        close +=
            std::abs(actual[i] - expected[i]) <= std::max(relative * std::abs(expected[i]), absolute) ? 1 : 0;
      }
      EXPECT_EQ(close, 3000U) << "role " << role;
    }
  });
  if (this_rank() != 0) return;
  EXPECT_EQ(run_cli({"convert", path_, path_ + "-merged", "--merge"}).status, 0);
  const std::vector<Spec> whole{{.name = "w", .shape = {90, 100}, .weight = DType::e4m3}};
  EXPECT_TRUE(Trainer({}, whole, {}, path_ + "-merged").state_of(0) ==
              Trainer({}, whole, {}, path_).state_of(0));
  EXPECT_EQ(read_manifest(path_ + "-merged").tensors[0].pieces.size(), 1U);
}

// Each element's root is on the same grid in any block. Its direction is counted in the new block's unit, and
// is at most sqrt(0.1^2 / 0.001 + 0.09^2 / 0.000999) = 4.26 after two steps, so that unit is at most 1/2.
RANK_TEST_F(ManyRanks, AnotherSplitOfTheCompactStateRoundsOnlyTheDirections) {
  const Config config{.state = StatePrecision::compact};
  const auto box = [](std::vector<std::int64_t> shape, std::vector<std::int64_t> offsets) {
    return std::vector<Spec>{{"w", std::move(shape), -1, {{90, 100}, std::move(offsets)}, DType::bf16}};
  };
  on_ranks(4, false, [&](const Context& context) {
    Trainer columns(context, box({90, 25}, {0, 25 * this_rank()}), config);
    columns.train_until(2);
    columns.optimizer->save(path_);
    EXPECT_TRUE(Trainer(context, columns.specs, config, path_).state_of(0) == columns.state_of(0));
  });
  const Trainer exact({.threads = 1}, {{"w", {90, 100}}}, {.state = StatePrecision::fp32}, path_);
  on_ranks(3, false, [&](const Context& context) {
    const Trainer rows(context, box({30, 100}, {30 * this_rank(), 0}), config, path_);
    const auto actual = rows.state_of(0);
    const auto expected = [&](int role) { return rows.specs[0].piece_of(exact.state_of(0)[role]); };
    EXPECT_EQ(actual[1], expected(1));
    EXPECT_EQ(actual[3], expected(3));
    const std::vector<float> m = expected(2);
    std::size_t close = 0;
    for (std::size_t i = 0; i < m.size(); ++i)
      close += std::abs(actual[2][i] - m[i]) <= (std::sqrt(actual[3][i]) + config.optimizer.eps) / 4 ? 1 : 0;
    EXPECT_EQ(close, 3000U);
  });
  if (this_rank() != 0) return;
  EXPECT_EQ(run_cli({"convert", path_, path_ + "-merged", "--merge"}).status, 0);
  const std::vector<Spec> whole{{.name = "w", .shape = {90, 100}, .weight = DType::bf16}};
  EXPECT_TRUE(Trainer({}, whole, config, path_ + "-merged").state_of(0) ==
              Trainer({}, whole, config, path_).state_of(0));
}

// The second half misses a step, so its moments are packed with an earlier offset.
RANK_TEST_F(ManyRanks, PiecesOfCompactStateKeepTheirOwnOffsets) {
  const Config config{.optimizer = {{.eps = 0.01}}, .state = StatePrecision::compact};
  on_ranks(2, false, [&](const Context& context) {
    Trainer half(context, {{"w", {4096}, -1, {{8192}, {}, 4096 * this_rank()}, DType::bf16}}, config);
    half.train_until(1);
    if (this_rank() == 1) half.optimizer->set_grad("w", {});
    half.optimizer->step();
    half.optimizer->save(path_);
    EXPECT_TRUE(Trainer(context, half.specs, config, path_).state_of(0) == half.state_of(0));
    const Trainer exact({.threads = 1}, {{"w", {8192}}}, {.state = StatePrecision::fp32}, path_);
    EXPECT_EQ(half.specs[0].piece_of(exact.state_of(0)[2]), half.state_of(0)[2]);
  });
}

RANK_TEST_F(ManyRanks, ReplicasAreWrittenOnceAndTheirDriftIsReported) {
  on_ranks(4, false, [&](const Context& context) {
    Trainer run(context, {{"steady", {100}}, {"drifting", {100}}}, {});
    run.train_until(1);
    run.optimizer->save(
        path_, {.user_data = std::to_string(this_rank() + 7), .rank_data = std::string(this_rank(), 'x')});
    const detail::Manifest saved = manifest();
    for (const detail::TensorRecord& tensor : saved.tensors)
      EXPECT_TRUE(tensor.stored_size() == 100 && !tensor.drifted);
    const LoadReport report = run.optimizer->load(path_);
    EXPECT_EQ(report.user_data, "7");
    EXPECT_THAT(report.rank_data, ElementsAre("", "x", "xx", "xxx"));

    if (this_rank() == 2) run.model.write_gradient(1, std::vector(100, 0.5F));
    run.optimizer->step();
    run.optimizer->save(path_);
    const detail::Manifest drifted = manifest();
    for (const detail::TensorRecord& tensor : drifted.tensors)
      EXPECT_EQ(tensor.drifted, tensor.name == "drifting");
    if (this_rank() == 0) {
      EXPECT_THAT(run_cli({"doctor", path_}).out, HasSubstr("Replicas had drifted"));
    }
  });
}

// Rank 2 is given a directory that does not exist, so its file cannot be created.
RANK_TEST_F(ManyRanks, AFailureOnOneRankIsAnErrorOnAllAndKeepsTheOldCheckpoint) {
  on_ranks(4, true, [&](const Context& context) {
    Trainer run(context, moe_specs(this_rank(), 4), {.zero_stage = 1});
    run.optimizer->save(path_);
    const std::set<std::string> files = names_in(path_);
    run.train_until(1);
    for (const bool background : {false, true}) {
      const auto save = [&] {
        run.optimizer->save(this_rank() == 2 ? path_ + "/nowhere" : path_, {.background = background});
        run.optimizer->wait_for_save();
      };
      EXPECT_TRUE(throws_naming<IoError>(save, {"rank 2", "nowhere"}));
      everyone().barrier();
      EXPECT_EQ(names_in(path_), files);
    }
    EXPECT_TRUE(throws_naming([&] { run.optimizer->save(path_, {.optimizer_state = this_rank() != 1}); },
                              {"rank 1", "optimizer_state"}));
    EXPECT_EQ(run.optimizer->load(path_).step, 0);
  });
}

RANK_TEST_F(ManyRanks, DamageThatOneRankSeesSendsAllToTheOlderCheckpoint) {
  on_ranks(4, true, [&](const Context& context) {
    Trainer run(context, moe_specs(this_rank(), 4), {.zero_stage = 1});
    for (const int step : {1, 2}) {
      run.train_until(step);
      run.optimizer->save(path_, {.keep_last = 2});
    }
    if (this_rank() == 0)
      std::filesystem::resize_file(path_ + "/step-00000002/fp8opt-000001-rank00003.safetensors", 100);
    everyone().barrier();
    const auto before = run.state_of(0);
    EXPECT_TRUE(throws_naming<CheckpointError>([&] { run.optimizer->load(path_ + "/step-00000002"); },
                                               {"truncated"}));
    EXPECT_TRUE(run.state_of(0) == before);
    EXPECT_EQ(run.optimizer->load(path_).step, 1);
  });
}

RANK_TEST_F(ManyRanks, ABackgroundSaveCommitsWithoutAnotherCollective) {
  on_ranks(4, true, [&](const Context& context) {
    Trainer run(context, moe_specs(this_rank(), 4), {.zero_stage = 1});
    run.optimizer->save(path_, {.background = true});
    for (int wait = 0; wait < 3000 && !has_checkpoint(path_); ++wait)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    EXPECT_TRUE(has_checkpoint(path_));
    run.optimizer->wait_for_save();
  });
}

}  // namespace
}  // namespace fp8opt::test
