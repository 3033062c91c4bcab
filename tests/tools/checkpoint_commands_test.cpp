#include <fmt/format.h>
#include <gmock/gmock.h>

#include <array>

#include "checkpoint/format/checksum.h"
#include "checkpoint/format/safetensors.h"
#include "tests/checkpoint/sample.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/data.h"
#include "tests/tools/run_json.h"

namespace fp8opt::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// One step of SGD with momentum at a rate of 1, so that every figure can be worked out by hand.
class CheckpointCommands : public testing::Test {
 protected:
  CheckpointCommands() {
    optimizer_.save(before_);
    model_[0].grad.write({-3, 4, 0, 0});
    model_[1].grad.write({0.5});
    optimizer_.step();
    model_[1].grad.write({INFINITY});
    optimizer_.step();
    optimizer_.save(after_, {.user_data = "abc"});
  }

  static Config config() {
    Config config = sgd(1);
    config.optimizer.momentum = 0.5;
    return config;
  }

  Scratch scratch_;
  std::string before_ = scratch_ / "before";
  std::string after_ = scratch_ / "after";
  std::string out_ = scratch_ / "out";
  Model model_{{"a.weight", {1, 1, 1, 1}}, {"=b<\"", {2}}};
  FP8Optimizer optimizer_ = model_.optimizer(config());
};

TEST_F(CheckpointCommands, InspectShowsTheRunItsTensorsAndTheirValues) {
  const Json summary = run_json({"inspect", after_, "--filter", "a.*"});
  EXPECT_EQ(summary["step"], 2);
  EXPECT_EQ(summary["skipped_steps"], 1);
  EXPECT_EQ(summary["optimizer"], "sgd");
  EXPECT_EQ(summary["parameters"], 5);
  EXPECT_EQ(summary["bytes_per_parameter"], 8);
  ASSERT_EQ(summary["tensors"].size(), 1U);
  EXPECT_EQ(summary["tensors"][0]["shape"], Json::parse("[4]"));
  EXPECT_EQ(summary["tensors"][0]["aliases"], Json::array());
  EXPECT_FALSE(summary["tensors"][0].contains("notes"));
  EXPECT_EQ(summary["scaler"]["dynamic"], false);
  EXPECT_EQ(summary["user_data_bytes"], 3);
  EXPECT_EQ(run_cli({"inspect", after_, "--values", "a.weight", "--count", "2"}).out,
            "checkpoint  " + after_ +
                "\nstep        2\nname        a.weight\nshape       [4]\n\n"
                "index  master   m\n"
                "    0       4  -3\n"
                "    1      -3   4\n");
  expect_error({"inspect", after_, "--filter", "zzz"}, 2, "'zzz'");
  expect_error({"inspect", after_, "--values", "a.weight", "--first", "4"}, 2, "4 elements");
}

TEST_F(CheckpointCommands, StatsGivesFiguresSortsAndCountsByBinade) {
  const Json rows = run_json({"stats", after_, "--slot", "m", "--sort", "rms"})["arrays"];
  ASSERT_EQ(rows.size(), 2U);
  EXPECT_EQ(rows[0]["name"], "a.weight");
  EXPECT_EQ(rows[0]["rms"], 2.5);
  EXPECT_EQ(rows[0]["amax"], 4);
  EXPECT_EQ(rows[0]["zero_share"], 0.5);
  const Json bins = run_json({"stats", after_, "--histogram", "a.weight"})["bins"];  // 4, -3, 1, 1
  ASSERT_EQ(bins.size(), 3U);
  EXPECT_TRUE(bins[0]["from"] == 1 && bins[0]["positive"] == 2);
  EXPECT_TRUE(bins[1]["from"] == 2 && bins[1]["negative"] == 1);
  expect_error({"stats", after_, "--slot", "v"}, 2, "no slot 'v'");
}

TEST_F(CheckpointCommands, StatsCountsSaturatedCodes) {
  Model model{{"w", {448, -448, 1, 0}, DType::e4m3}};
  model[0].parameter.frozen = true;
  model.optimizer({}).save(out_);
  EXPECT_EQ(run_json({"stats", out_})["arrays"][0]["saturated_share"], 0.5);
}

TEST_F(CheckpointCommands, HistoryKeepsNamesAsTextInEveryFormat) {
  const Json steps = run_json({"history", after_})["steps"];
  EXPECT_NEAR(steps[0]["grad_norm"].get<double>(), std::sqrt(25.25), 1e-12);
  EXPECT_EQ(steps[1]["grad_norm"], "inf");
  EXPECT_EQ(steps[1]["overflow_parameter"], "=b<\"");
  EXPECT_THAT(run_cli({"history", after_, "--format", "csv", "--last", "1"}).out,
              testing::EndsWith("overflow_rank\n2,inf,inf,inf,1,1,1,overflow,\"'=b<\"\"\",0\n"));
  EXPECT_THAT(run_cli({"history", after_, "--format", "svg"}).out,
              AllOf(HasSubstr("=b&#60;&#34;</title>"), testing::EndsWith("</svg>\n")));
  EXPECT_THAT(run_cli({"history", after_}).out, AllOf(HasSubstr("norm: 5.0249"), HasSubstr("skipped | x\n")));
  EXPECT_THAT(run_cli({"history", before_}).out, HasSubstr("no steps"));
}

TEST_F(CheckpointCommands, DiffGivesSettingsAndChanges) {
  const Json diff = run_json({"diff", before_, after_, "--filter", "a.weight"});
  EXPECT_EQ(diff["settings"][0], Json::parse(R"({"setting": "step", "a": 0, "b": 2})"));
  ASSERT_EQ(diff["changes"].size(), 2U);
  EXPECT_EQ(diff["changes"][1], Json::parse(R"({"name": "a.weight", "slot": "master", "relative_change": 2.5,
                                               "rms_change": 2.5, "max_change": 4, "changed_share": 0.5})"));
  EXPECT_EQ(run_json({"diff", after_, after_})["arrays_changed"], 0);

  Config other = config();
  other.gradient_clipping = 3;
  Model({{"a.weight", {1}}, {"c", {1}}}).optimizer(other).save(out_);
  EXPECT_THAT(run_cli({"diff", before_, out_}).out,
              AllOf(HasSubstr("gradient_clipping"), HasSubstr("[4] in A, [1] in B"), HasSubstr("only in A"),
                    HasSubstr("only in B")));
}

TEST_F(CheckpointCommands, VerifyFindsTheNewestGoodCheckpointOfARun) {
  model_[1].grad.write({1});
  for (int step = 3; step <= 5; ++step) {
    if (step == 5) optimizer_.set_lr(3e38);
    optimizer_.step();
    optimizer_.save(out_, {.keep_last = 9});
  }
  EXPECT_EQ(run_json({"verify", out_ + "/step-00000004"})["checkpoints"][0]["good"], true);
  corrupt_data(out_ + "/step-00000004");
  const Json verdict = run_json({"verify", out_}, 1);
  EXPECT_EQ(verdict["newest_good"], out_ + "/step-00000003");
  EXPECT_THAT(verdict["checkpoints"][0]["problem"].get<std::string>(), HasSubstr("not finite"));
  EXPECT_THAT(verdict["checkpoints"][1]["problem"].get<std::string>(), HasSubstr("corrupt"));
  EXPECT_EQ(run_json({"stats", out_}, 1)["arrays"][0]["nonfinite_share"], 0.5);
  EXPECT_EQ(run_json({"stats", out_, "--histogram", "a.weight"}, 1)["bins"].back()["from"], "inf");
  EXPECT_EQ(run_json({"inspect", out_})["finite"], false);
  for (const char* command : {"export", "convert"}) {
    const Json copied = run_json({command, out_, scratch_ / command}, 1);
    EXPECT_EQ(copied["step"], 5);
    EXPECT_THAT(copied["notices"][0].get<std::string>(), HasSubstr("not finite"));
  }
}

TEST_F(CheckpointCommands, DoNotPassOverACheckpointOfANewerVersion) {
  for (int step = 3; step <= 4; ++step) {
    optimizer_.step();
    optimizer_.save(out_, {.keep_last = 2});
  }
  const std::string body = R"({"format": "fp8opt-checkpoint", "version": 3, )";
  write_file(out_ + "/step-00000004/manifest.json",
             body + fmt::format("\"checksum\": \"{:016x}\"\n}}\n", detail::checksum_of(body)));
  for (const char* command : {"inspect", "verify"}) expect_error({command, out_}, 1, "newer fp8opt");
}

TEST_F(CheckpointCommands, ExportRescuesTheWeightsBesideDamagedMoments) {
  const std::string path = after_ + "/" + read_manifest(after_).files[0].name;
  const std::array m{-3.0F, 4.0F};
  std::string bytes = read_file(path);
  bytes.at(bytes.rfind(std::string_view(reinterpret_cast<const char*>(m.data()), sizeof m))) ^= 1;
  write_file(path, bytes);
  expect_error({"export", after_, out_}, 1, "corrupt");
  EXPECT_EQ(run_json({"export", after_, out_, "--weights-only"})["tensor_count"], 2);
}

TEST_F(CheckpointCommands, ExitCodesTellABadInputFromAFailureToRun) {
  corrupt_data(after_);
  for (const char* command : {"stats", "doctor"}) expect_error({command, after_}, 1, "corrupt");
  for (const char* command : {"diff", "convert", "export"}) {
    expect_error({command, after_, command == std::string("diff") ? before_ : out_}, 1, "corrupt");
  }
  EXPECT_FALSE(std::filesystem::exists(out_));
  expect_error({"inspect", scratch_ / ""}, 1, "not a checkpoint");
  expect_error({"inspect", out_}, 2, "does not exist");
  expect_error({"inspect"}, 2, "PATH");
  expect_error({"convert", before_, before_}, 2, "holds a checkpoint already");
  expect_error({"export", before_, before_ + "/manifest.json"}, 2, "exists already");
  EXPECT_EQ(run_cli({"stats", "--help"}).status, 0);
}

void write_safetensors(const std::string& path, const std::vector<std::pair<std::string, float>>& tensors) {
  std::filesystem::remove(path);
  const auto file = detail::make_posix_file_system()->create(path);
  std::vector<detail::SafetensorsEntry> entries;
  entries.reserve(tensors.size());
  for (const auto& tensor : tensors) entries.push_back({tensor.first, "F32", {1}});
  detail::SafetensorsWriter writer(*file, entries);
  for (std::size_t index = 0; index < tensors.size(); ++index)
    writer.append(index, &tensors[index].second, sizeof(float));
  writer.finish();
}

TEST_F(CheckpointCommands, ImportNamesWhatIsWrongWithItsInput) {
  const std::string in = scratch_ / "in.safetensors";
  write_file(scratch_ / "config.json", "{}");
  const std::vector<std::string> command{"import", in, out_, "--config", scratch_ / "config.json",
                                         "--step", "3"};
  write_safetensors(in, {{"w", 1}, {"w/m", 1}});
  expect_error(command, 1, "only some of the moments");
  write_safetensors(in, {{"w", 1}, {"w/exp_avg", 1}});
  expect_error(command, 1, "slots, [m, v]");
  write_safetensors(in, {{"w", 1}, {"w/m", 1}, {"w/v", -1}});
  expect_error(command, 1, "element 0 of 'w/v' is -1");
  expect_error({command.begin(), command.end() - 2}, 2, "--step");
  expect_error({"import", in, out_}, 2, "--config");
  EXPECT_FALSE(has_checkpoint(out_));

  write_safetensors(in, {{"\x1b[2J\n", 1}, {"e[expert 2]", 5}});
  run_json(command);
  EXPECT_EQ(read_manifest(out_).tensors[1].key(), detail::TensorKey("e", 2));
  for (const char* name : {"inspect", "stats"}) {
    EXPECT_THAT(run_cli({name, out_}).out, AllOf(HasSubstr("\\x1b[2J\\x0a"), Not(HasSubstr("\x1b"))));
  }
}

// In this fixture, m is 3 in every seventh element and 1 in the others, with either sign, and v is its
// square.
class CompactFixture : public testing::Test {
 protected:
  Scratch scratch_;
  std::string in_ = data_path("checkpoint-v2-compact");
};

TEST_F(CompactFixture, InspectVerifyAndStatsDecodeIt) {
  const Json summary = run_json({"inspect", in_});
  EXPECT_EQ(summary["state"], "compact");
  EXPECT_EQ(summary["formats"][0], Json::parse(R"({"weight": "bf16", "master": "bf16+8",
      "m": "direction_5/flat_128", "v": "root_11/flat_128", "tensor_count": 1, "parameters": 4096,
      "bytes_per_parameter": 5.015625})"));
  EXPECT_EQ(summary["formats"][1]["master"], "i16/flat_128");
  EXPECT_EQ(run_json({"inspect", in_, "--values", "f16", "--first", "4095"})["values"],
            Json::parse(R"([{"index": 4095, "master": 0.09375, "m": -3, "v": 9}])"));
  EXPECT_EQ(run_json({"verify", in_})["newest_good"], in_);

  const Json rows = run_json({"stats", in_, "--filter", "e4m3"})["arrays"];
  EXPECT_EQ(rows[1]["amax"], 3);
  EXPECT_EQ(rows[2]["amax"], 9);
  EXPECT_DOUBLE_EQ(rows[1]["rms"].get<double>(), std::sqrt((586 * 9 + 3510) / 4096.0));
  EXPECT_EQ(rows[1]["saturated_share"], 0);
  const Json bins = run_json({"stats", in_, "--histogram", "bf16", "--slot", "v"})["bins"];
  EXPECT_TRUE(bins[1]["from"] == 8 && bins[1]["positive"] == 586);
}

TEST_F(CompactFixture, LosesNothingOnItsWayThroughOtherForms) {
  const auto expect_same = [&](const std::string& other) {
    const Json diff = run_json({"diff", in_, other});
    EXPECT_EQ(diff["arrays_compared"], 9);
    EXPECT_EQ(diff["arrays_changed"], 0) << other;
  };
  expect_same(data_path("checkpoint-v2-lean"));
  run_json({"convert", in_, scratch_ / "fp32", "--state", "fp32"});
  expect_same(scratch_ / "fp32");
  run_json({"convert", scratch_ / "fp32", scratch_ / "back", "--state", "compact"});
  const std::string data = "/fp8opt-000001-rank00000.safetensors";
  EXPECT_TRUE(read_file(scratch_ / "back" + data) == read_file(in_ + data));
  run_json({"export", in_, scratch_ / "plain"});
  run_json({"import", scratch_ / "plain", scratch_ / "imported"});
  expect_same(scratch_ / "imported");
}

class TrainedCheckpoint : public testing::Test {
 protected:
  TrainedCheckpoint() {
    train_until(model_, optimizer_, 6);
    optimizer_.save(in_, {.user_data = "position", .rank_data = "mine"});
  }

  Scratch scratch_;
  std::string in_ = scratch_ / "in";
  std::string out_ = scratch_ / "out";
  Model model_ = mixed_model(1);
  FP8Optimizer optimizer_ = model_.optimizer(mixed_config());
};

TEST_F(TrainedCheckpoint, ConvertGivesWhatALoadIntoThatPrecisionGives) {
  // Codes, and 34 scales for each scaled array of 4300 elements.
  const std::vector<std::tuple<std::string, StatePrecision, int>> cases{
      {"fp32", StatePrecision::fp32, 12 * 4300},
      {"lean", StatePrecision::lean, 4 * 4300 + 3 * 34},
      {"minimal", StatePrecision::minimal, 3 * 4300 + 2 * 34},
      {"compact", StatePrecision::compact, 4 * 4300 + 3 * 34}};
  for (const auto& [name, state, bytes] : cases) {
    run_json({"convert", in_, out_ + name, "--state", name});
    EXPECT_EQ(run_json({"inspect", out_ + name})["tensors"][0]["bytes"], bytes);
    Model a = mixed_model(2);
    Model b = mixed_model(3);
    FP8Optimizer direct(FromCheckpoint{in_}, a.parameters(), mixed_config(state));
    FP8Optimizer converted(FromCheckpoint{out_ + name}, b.parameters(), mixed_config(state));
    train_until(a, direct, 8);
    train_until(b, converted, 8);
    EXPECT_TRUE(everything(a, direct) == everything(b, converted)) << name;
    EXPECT_EQ(converted.last_load().user_data, "position");
    EXPECT_THAT(converted.last_load().rank_data, ElementsAre("mine"));
  }
}

TEST_F(TrainedCheckpoint, ConvertSetsTheLossScaleAndNothingElse) {
  expect_error({"convert", in_, out_, "--loss-scale", "0"}, 2, "positive");
  expect_error({"convert", in_, out_, "--loss-scale", "0.5"}, 2, "bounds");
  run_json({"convert", in_, out_, "--loss-scale", "64"});
  EXPECT_EQ(run_json({"diff", in_, out_})["arrays_changed"], 0);
  optimizer_.load(out_);
  EXPECT_EQ(optimizer_.loss_scale(), 64);
}

TEST_F(TrainedCheckpoint, ExportThenImportKeepsEveryValue) {
  const std::string plain = scratch_ / "plain.safetensors";
  run_json({"export", in_, plain});
  const detail::SafetensorsReader file(*detail::make_posix_file_system(), plain);
  std::vector<float> v(4300);
  file.read(*file.find("fp8/v"), 0, v.data(), v.size() * sizeof(float));
  EXPECT_EQ(v, optimizer_.read_slot("fp8", "v"));
  EXPECT_EQ(file.metadata().at("step"), "4");

  run_json({"import", plain, out_});
  const Model other = mixed_model(2);
  const FP8Optimizer imported(FromCheckpoint{out_}, other.parameters(), mixed_config());
  EXPECT_EQ(imported.counts("bf16").updates, 4);
  EXPECT_EQ(imported.lr("slow"), optimizer_.lr("slow"));
  for (const char* name : {"fp8", "bf16", "delayed", "gain", "frozen"})
    EXPECT_EQ(imported.read_master(name), optimizer_.read_master(name));
  EXPECT_EQ(imported.read_slot("bf16", "m"), optimizer_.read_slot("bf16", "m"));
  EXPECT_EQ(imported.read_slot("fp8", "v"), v);
}

}  // namespace
}  // namespace fp8opt::test
