// The checkpoint commands on a run with Muon, AdamW and Lion, a group with its own state, and an average.
#include "checkpoint/format/safetensors.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/products.h"
#include "tests/tools/run_json.h"

namespace fp8opt::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class SeveralOptimizers : public testing::Test {
 protected:
  SeveralOptimizers() {
    train_until(model_, optimizer_, 2);
    optimizer_.save(in_);
  }

  // Only the loop says that "router" is in its group.
  static Model make_model(std::uint64_t seed) {
    Model model({{"matrix", gaussian(4096, seed, 0.02), DType::e4m3},
                 {"wte", gaussian(4096, seed + 1, 0.02), DType::bf16},
                 {"router", gaussian(4096, seed + 2, 0.02), DType::bf16, DType::f32, "signs"},
                 {"frozen", gaussian(5, seed + 3)}},
                with_products());
    for (int index = 0; index < 3; ++index) model[index].parameter.shape = {32, 128};
    model[3].parameter.frozen = true;
    return model;
  }

  static Config config_in(StatePrecision state) {
    Config config{.optimizer = {{.lr = 0.02}, OptimizerType::muon}, .state = state, .weight_average = 0.75};
    config.muon.adamw_lr = 1e-3;
    config.groups = {{.name = "signs",
                      .state = StatePrecision::lean,
                      .optimizer = OptimizerConfig{{.lr = 1e-4}, OptimizerType::lion}}};
    return config;
  }

  // After a load and some more steps.
  static std::vector<std::vector<float>> resumed(const std::string& path, StatePrecision state) {
    Model model = make_model(9);
    FP8Optimizer optimizer(FromCheckpoint{path}, model.parameters(), config_in(state), model.context());
    train_until(model, optimizer, 5);
    std::vector all{optimizer.read_slot("wte", "v"), optimizer.read_master("frozen")};
    for (const char* name : {"matrix", "wte", "router"}) {
      all.insert(all.end(), {optimizer.read_master(name), optimizer.read_slot(name, "m"),
                             optimizer.read_slot(name, "weight_average")});
    }
    return all;
  }

  std::vector<float> exported(const std::string& name) const {
    const detail::SafetensorsReader file(*detail::make_posix_file_system(), plain_);
    const detail::SafetensorsEntry* entry = file.find(name);
    if (entry == nullptr) return {};
    std::vector<float> values(detail::element_count(entry->shape, name));
    file.read(*entry, 0, values.data(), values.size() * sizeof(float));
    return values;
  }

  Scratch scratch_;
  std::string in_ = scratch_ / "in";
  std::string out_ = scratch_ / "out";
  std::string plain_ = scratch_ / "plain.safetensors";
  Model model_ = make_model(1);
  FP8Optimizer optimizer_ = model_.optimizer(config_in(StatePrecision::compact));
};

TEST_F(SeveralOptimizers, InspectGivesEachGroupsOptimizerAndState) {
  const Json summary = run_json({"inspect", in_});
  std::vector<std::string> groups;
  for (const Json& group : summary["groups"]) {
    groups.push_back(
        Json::array({group["group"], group["optimizer"], group["state"], group["lr"], group["tensor_count"]})
            .dump());
  }
  EXPECT_THAT(groups, ElementsAre(R"(["","muon","compact",0.02,1])", R"(["signs","lion","lean",0.0001,1])",
                                  R"(["adamw","adamw","compact",0.001,1])"));
  EXPECT_EQ(summary["weight_average"], 0.75);
  EXPECT_EQ(run_json({"inspect", in_, "--filter", "wte"})["tensors"][0]["optimizer"], "adamw");
  EXPECT_EQ(run_json({"inspect", in_, "--values", "matrix"})["values"][3]["weight_average"],
            optimizer_.read_slot("matrix", "weight_average")[3]);
  EXPECT_EQ(run_json({"verify", in_})["newest_good"], in_);
  EXPECT_EQ(run_json({"stats", in_, "--slot", "weight_average"})["arrays"].size(), 3U);
}

TEST_F(SeveralOptimizers, ACopyHasTheSameValues) {
  run_json({"convert", in_, out_, "--merge"});
  const Json difference = run_json({"diff", in_, out_});
  EXPECT_EQ(difference["arrays_compared"], 3 + 4 + 3 + 1);
  EXPECT_EQ(difference["arrays_changed"], 0);
}

TEST_F(SeveralOptimizers, ConvertGivesWhatALoadIntoThatStateGives) {
  for (const char* name : {"fp32", "fp8", "minimal", "compact"}) {
    const std::string path = scratch_ / name;
    const Json report = run_json({"convert", in_, path, "--state", name});
    EXPECT_THAT(report["notices"], ElementsAre("group 'signs' keeps its own state, lean"));
    const StatePrecision state = Config::from_json(run_json({"inspect", path})["config"].dump()).state;
    EXPECT_TRUE(resumed(path, state) == resumed(in_, state)) << name;
    EXPECT_EQ(run_json({"stats", path, "--filter", "router", "--slot", "m"})["arrays"][0]["format"],
              "e4m3/flat_128");
  }
}

TEST_F(SeveralOptimizers, ExportThenImportGoesOnAlike) {
  run_json({"export", in_, plain_});
  EXPECT_EQ(exported("matrix/m"), optimizer_.read_slot("matrix", "m"));
  EXPECT_THAT(exported("matrix/v"), ElementsAre());
  run_json({"import", plain_, out_});
  EXPECT_TRUE(resumed(out_, StatePrecision::fp32) == resumed(in_, StatePrecision::fp32));

  write_file(scratch_ / "sgd.json", "optimizer: {type: 'SGD', params: {momentum: 0.9}}");
  expect_error({"import", plain_, scratch_ / "other", "--config", scratch_ / "sgd.json"}, 1,
               "'matrix' has the moments of 'muon', and the settings are for 'sgd'");
}

TEST_F(SeveralOptimizers, ExportWritesTheAverageInPlaceOfTheMasters) {
  run_json({"export", in_, plain_, "--averaged"});
  for (const char* name : {"matrix", "wte", "router"}) {
    EXPECT_EQ(exported(name), optimizer_.read_slot(name, "weight_average"));
    EXPECT_NE(exported(name), optimizer_.read_master(name));
  }
  EXPECT_EQ(exported("frozen"), optimizer_.read_master("frozen"));
  EXPECT_THAT(exported("wte/m"), ElementsAre());

  optimizer_.save(out_, {.optimizer_state = false});
  expect_error({"export", out_, scratch_ / "none.safetensors", "--averaged"}, 2, "has no average");
}

TEST_F(SeveralOptimizers, DiffDoesNotTakeMuonsMomentumForAdams) {
  Model model = make_model(1);
  Config config = config_in(StatePrecision::compact);
  config.optimizer.type = OptimizerType::adamw;
  model.optimizer(config).save(out_);
  const Json difference = run_json({"diff", in_, out_, "--filter", "matrix"});
  EXPECT_EQ(difference["unmatched"][0]["difference"], "muon in A, adamw in B");
  EXPECT_EQ(difference["arrays_compared"], 2);
}

// Ten steps have a norm of 5, and the eleventh one of 500.
TEST(HistoryCommand, HasTheLossesTheTensorsNormsAndTheSpikes) {
  Model model{{"a", {0}}, {"b\"", {0}}};
  FP8Optimizer optimizer = model.optimizer({.spike_threshold = 2, .tensor_norm_history = 2});
  for (int step = 1; step <= 11; ++step) {
    model[0].grad.write({step == 11 ? 300.0F : 4.0F});
    model[1].grad.write({step == 11 ? 400.0F : 3.0F});
    if (step != 1) optimizer.report_loss(static_cast<float>(5 - step));
    optimizer.step();
  }
  const Scratch scratch;
  const std::string path = scratch / "c";
  optimizer.save(path);

  const Json steps = run_json({"history", path})["steps"];
  EXPECT_TRUE(steps[0]["loss"].is_null() && steps[8]["tensor_norms"].is_null());
  EXPECT_EQ(steps[9]["largest_tensor"], "a");
  EXPECT_EQ(steps[10]["loss"], -6);
  EXPECT_EQ(steps[10]["skip_reason"], "spike");
  EXPECT_EQ(steps[10]["tensor_norms"], Json::parse(R"({"a": 300, "b\"": 400})"));
  EXPECT_THAT(run_cli({"history", path, "--format", "csv", "--last", "3"}).out,
              AllOf(HasSubstr("overflow_rank,loss,largest_tensor,largest_norm\n"), HasSubstr(",-1,-4,,\n"),
                    testing::EndsWith(",spike,,-1,-6,\"b\"\"\",400\n")));
  EXPECT_THAT(run_cli({"history", path}).out, AllOf(HasSubstr("loss\n         3 | *\n"), HasSubstr("-6 |"),
                                                    HasSubstr("spike |          x\n")));
  EXPECT_EQ(run_json({"inspect", path})["last_loss"], -6);
}

}  // namespace
}  // namespace fp8opt::test
