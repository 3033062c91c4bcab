// Converting, exporting and importing as library calls. tests/tools has the details, through the command.
#include "runtime/convert/convert.h"

#include <gmock/gmock.h>

#include <atomic>
#include <map>

#include "checkpoint/reshard/transfer.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/data.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using detail::open_checkpoint;
using testing::ElementsAre;
using testing::Pair;

// This fixture has a matrix of 64 by 64 in two shards, with m and v, and a frozen table of 64 elements.
std::unique_ptr<detail::CheckpointReader> open_sharded_fixture() {
  return open_checkpoint(data_path("checkpoint-v1-ranks"));
}

// One step took these from 0, 1/8, 2/8 and 3/8, against gradients with the signs -, +, + and -.
void expect_fixture_masters(const std::string& path) {
  const auto reader = open_checkpoint(path);
  std::vector<float> values(4);
  read_floats(*reader, *detail::select_tensors(reader->manifest(), "matrix").at(0), 0, {{}, {0, 4}},
              values.data());
  EXPECT_THAT(values, ElementsAre(0.125, 0, 0.125, 0.5));
}

TEST(ConvertCheckpoint, AppliesItsOptionsAndReportsEachStage) {
  const Scratch scratch;
  std::map<std::string, std::atomic<std::int64_t>> done;
  std::map<std::string, std::int64_t> totals;
  const auto start_stage = [&](std::string_view name, std::int64_t total) -> detail::OnProgress {
    totals[std::string(name)] = total;
    return [&stage = done[std::string(name)]](std::int64_t amount) { stage += amount; };
  };
  const detail::Manifest copy = convert_checkpoint(
      *open_sharded_fixture(), scratch / "copy",
      {.state = StatePrecision::fp32, .loss_scale = 32, .merge = true, .start_stage = start_stage});
  constexpr std::int64_t kElements = 3 * 64 * 64 + 64;
  EXPECT_THAT(totals, ElementsAre(Pair("checksums", testing::Gt(0)), Pair("converting", kElements)));
  EXPECT_EQ(done["converting"], kElements);
  EXPECT_EQ(saved_config(copy).state, StatePrecision::fp32);
  EXPECT_EQ(copy.scaler.scale, 32);
  EXPECT_EQ(select_tensors(copy, "matrix").at(0)->pieces.size(), 1U);
  expect_fixture_masters(scratch / "copy");
  EXPECT_TRUE(throws_naming<IoError>([&] { convert_checkpoint(*open_sharded_fixture(), scratch / "copy"); },
                                     {"already"}));
}

TEST(ConvertCheckpoint, PacksTheShardsOfVersion1) {
  const Scratch scratch;
  const detail::Manifest copy =
      convert_checkpoint(*open_sharded_fixture(), scratch / "copy", {.state = StatePrecision::compact});
  EXPECT_EQ(select_tensors(copy, "matrix").at(0)->bytes(), 4 * 4096 + 3 * 32);
  convert_checkpoint(*open_checkpoint(scratch / "copy"), scratch / "merged", {.merge = true});
  expect_fixture_masters(scratch / "merged");
  const auto merged = open_checkpoint(scratch / "merged");
  std::vector<float> m(4);
  read_floats(*merged, *detail::select_tensors(merged->manifest(), "matrix").at(0), 1, {{}, {4092, 4096}},
              m.data());
  EXPECT_THAT(m, ElementsAre(-1, 1, 1, -1));
}

TEST(ImportCheckpoint, TakesWhatWasExported) {
  const Scratch scratch;
  const detail::ExportResult exported =
      export_checkpoint(*open_sharded_fixture(), scratch / "plain", {.filter = "matrix"});
  EXPECT_EQ(exported.tensors, 1U);
  EXPECT_EQ(exported.bytes, std::filesystem::file_size(scratch / "plain"));
  const auto import_at = [&](std::int64_t step) {
    return detail::import_checkpoint(scratch / "plain", scratch / "back", {.step = step}).manifest;
  };
  EXPECT_TRUE(throws_naming([&] { import_at(-1); }, {"-1", "not a count"}));
  const detail::Manifest imported = import_at(7);
  EXPECT_EQ(imported.step(), 7);
  EXPECT_THAT(imported.slot_names(), ElementsAre("m", "v"));
  expect_fixture_masters(scratch / "back");
}

}  // namespace
}  // namespace fp8opt::test
