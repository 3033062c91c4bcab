#include <gmock/gmock.h>

#include <cmath>

#include "checkpoint/format/index.h"
#include "checkpoint/format/merge.h"
#include "checkpoint/memory_file.h"
#include "tests/checkpoint/sample.h"
#include "tests/checkpoint/sealing.h"
#include "tests/support/data.h"

namespace fp8opt::test {
namespace {

using detail::Manifest;
using testing::ElementsAre;
using testing::HasSubstr;

auto is_refused_for(const std::string& cause) {
  return testing::ThrowsMessage<CheckpointError>(HasSubstr(cause));
}

Manifest written_and_read(const Manifest& manifest) {
  Manifest named = manifest;
  named.index.name = "fp8opt-000001-index.safetensors";
  Manifest read = detail::parse_manifest(manifest_text(named), "it");
  read_index(std::make_shared<detail::MemoryFile>(index_bytes(manifest)), "it", read);
  return read;
}

TEST(Manifest, KeepsOddNamesAndNumbersExactly) {
  Manifest manifest = sample_manifest(2);
  manifest.tensors[0].name = "a\"\n\x1b\xff";
  manifest.tensors[0].aliases = {"größe", "", std::string(300'000, 'x')};
  manifest.groups.push_back({.name = "\"\n\xff"});
  manifest.scaler = {0x1.fffffep127F, 0x1p-149F, 3, 2};
  manifest.history = {
      {.step = 1, .grad_norm = 0.1 + 0.2, .dense_norm = 1e300},
      {.step = 2, .skip_reason = SkipReason::overflow, .grad_norm = HUGE_VAL, .dense_norm = NAN}};
  EXPECT_TRUE(std::ranges::all_of(manifest_text(manifest),
                                  [](char byte) { return byte == '\n' || (byte >= ' ' && byte <= '~'); }));
  const Manifest parsed = written_and_read(manifest);
  EXPECT_EQ(parsed.tensors[0].name, manifest.tensors[0].name);
  EXPECT_EQ(parsed.tensors[0].aliases, manifest.tensors[0].aliases);
  EXPECT_EQ(parsed.groups[1].name, manifest.groups[1].name);
  EXPECT_EQ(parsed.scaler.scale, 0x1.fffffep127F);
  EXPECT_EQ(parsed.scaler.override_scale, 0x1p-149F);
  EXPECT_EQ(parsed.history[0].grad_norm, 0.1 + 0.2);
  EXPECT_EQ(parsed.history[0].dense_norm, 1e300);
  EXPECT_TRUE(parsed.history[1].skipped && std::isinf(parsed.history[1].grad_norm) &&
              std::isnan(parsed.history[1].dense_norm));
}

TEST(Manifest, EachGroupHasItsOwnOptimizerAndSlots) {
  Manifest manifest = sample_manifest(1);
  manifest.groups.push_back(
      {"matrices", {}, "adamw", {{"m", SlotKind::momentum}, {"v", SlotKind::variance}}});
  manifest.tensors.push_back({.name = "matrix", .shape = {0}, .group = 1});
  const Manifest parsed = written_and_read(manifest);
  EXPECT_THAT(parsed.roles(parsed.tensors[0]), ElementsAre("master", "m"));
  EXPECT_THAT(parsed.roles(parsed.tensors[1]), ElementsAre("master", "m", "v"));
  EXPECT_EQ(parsed.groups[1].optimizer, "adamw");
}

TEST(Manifest, KeepsAnAverageTheSpikeGuardLossesAndTensorNorms) {
  Manifest manifest = sample_manifest(2);
  manifest.groups.push_back(
      {"matrices", {}, "muon", {{"m", SlotKind::fine}, {"weight_average", SlotKind::exact}}, false, true});
  manifest.spike_guard = {0.1, 7, 2};
  manifest.history = {
      {.step = 1}, {.step = 2, .skip_reason = SkipReason::spike, .loss = -0.3, .tensor_norms = {{"w", 0.7}}}};
  const Manifest parsed = written_and_read(manifest);
  EXPECT_EQ(parsed.groups[1].own_slot_count(), 1U);
  EXPECT_EQ(parsed.groups[1].slots[0].kind, SlotKind::fine);
  const detail::SpikeGuardRecord guard = parsed.spike_guard.value_or(detail::SpikeGuardRecord{});
  EXPECT_EQ(std::tuple(guard.mean_norm, guard.steps, guard.skipped_in_a_row), std::tuple(0.1, 7, 2));
  EXPECT_TRUE(!parsed.history[0].loss && parsed.history[0].tensor_norms.empty());
  EXPECT_EQ(parsed.history[1].skip_reason, SkipReason::spike);
  EXPECT_EQ(parsed.history[1].loss, -0.3);
  EXPECT_EQ(parsed.history[1].tensor_norms, manifest.history[1].tensor_norms);

  manifest.groups[1].slots.pop_back();
  EXPECT_THAT([&] { validate_manifest(manifest, "it"); }, is_refused_for("lacks the slot of its average"));
  manifest.spike_guard = {NAN, 7, 2};
  EXPECT_THAT([&] { validate_manifest(manifest, "it"); }, is_refused_for("the mean of recent norms is nan"));
}

// A piece is a cut, a file and a count of 4 bytes each, an offset of 8, and 8 for each checksum.
TEST(Manifest, GrowsOnlyInItsIndexAndBy44BytesForAPieceOfAdam) {
  const auto split = [](std::int64_t ways) {
    Manifest manifest = sample_manifest(1);
    detail::CutPool cuts;
    manifest.tensors.resize(3000, {.name = "w", .shape = {8192}});
    for (detail::TensorRecord& tensor : manifest.tensors) {
      tensor.pieces.assign(ways, {cuts.share({{8192}, {}, {0, 128}, std::vector<detail::ArrayFormat>(3)})});
    }
    return manifest;
  };
  EXPECT_EQ(manifest_text(split(20)), manifest_text(sample_manifest(1)));
  EXPECT_NEAR(index_bytes(split(20)).size() - index_bytes(split(10)).size(), 44 * 10 * 3000, 100);
  EXPECT_EQ(written_and_read(split(20)).tensors.back().pieces.size(), 20U);
}

TEST(Manifest, TheLimitsNameThemselves) {
  EXPECT_NO_THROW(detail::require_within_limits(1'000'000, 16'000'000));
  EXPECT_THAT([] { detail::require_within_limits(1'000'000, 16'000'001); },
              testing::ThrowsMessage<ArgumentError>(HasSubstr("16000001 pieces")));
}

class Damage : public testing::Test {
 protected:
  using Edit = std::array<std::string, 3>;  // from, to, and the error

  Damage() { save_sample(files_, {"c", 0, 7}); }

  void read() const { detail::CheckpointReader(files_, "c").verify_all(1); }

  void edit_manifest(const std::string& from, const std::string& to) {
    std::string& text = files_->contents("c/manifest.json");
    ASSERT_NE(text.find(from), std::string::npos) << from;
    text = resealed(text.replace(text.find(from), from.size(), to));
  }

  void expect_refusals(const std::vector<Edit>& edits) {
    const auto sound = files_;
    for (const Edit& edit : edits) {
      files_ = sound->after_kill();
      edit_manifest(edit[0], edit[1]);
      EXPECT_THAT([&] { read(); }, is_refused_for(edit[2])) << edit[2];
    }
    files_ = sound;
  }

  struct Column {
    std::string dtype;
    std::string bytes;
  };
  using Columns = std::map<std::string, Column>;

  template <class T>
  static std::string bytes_of(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }

  void edit_index(const std::function<void(Columns&)>& edit) {
    const detail::SafetensorsReader index(*files_, "c/fp8opt-000001-index.safetensors");
    Columns columns;
    for (const detail::SafetensorsEntry& entry : index.entries()) {
      Column& column = columns[entry.name] = {entry.dtype, std::string(entry.bytes, '\0')};
      index.read(entry, 0, column.bytes.data(), column.bytes.size());
    }
    edit(columns);
    std::vector<detail::SafetensorsEntry> entries;
    for (const auto& [name, column] : columns) {
      entries.push_back(
          {name, column.dtype, {std::ssize(column.bytes) * 8 / std::stoi(column.dtype.substr(1))}});
    }
    detail::MemoryFile file;
    detail::SafetensorsWriter writer(file, entries);
    std::size_t entry = 0;
    for (const auto& [name, column] : columns)
      writer.append(entry++, column.bytes.data(), column.bytes.size());
    writer.finish();
    replace_index(*files_, "c", file.take());
  }

  std::shared_ptr<MemoryFileSystem> files_ = std::make_shared<MemoryFileSystem>();
};

TEST_F(Damage, ASealedManifestStillHasToMakeSense) {
  const std::string index = "fp8opt-000001-index.safetensors";
  expect_refusals({{"\"version\": 2", "\"version\": 3", "newer fp8opt"},
                   {"fp8opt-checkpoint", "other-checkpoint", "not the manifest of an fp8opt checkpoint"},
                   {index, "../" + index, "own directory"},
                   {index, "fp8opt-000002-index.safetensors", "is missing"},
                   {"\"config\": {}", "\"config\": " + std::string(100'000, '['), "nests deeper"},
                   {"\"applied_steps\": 7", "\"applied_steps\": -7", "applied steps is -7"},
                   {"\"applied_steps\": 7", R"("applied_steps": "7")",
                    "'applied_steps' in the top level must be an integer"},
                   {R"("name": "", )", R"("name": "other", )", "lacks the default group"},
                   {R"({"name": "m", "kind": "momentum"})", "", "a piece has 2 arrays, not 1"},
                   {"\"scale\": 1", "\"scale\": 0", "loss scale is 0"}});
}

TEST_F(Damage, ASealedIndexStillHasToMakeSense) {
  const std::vector<Edit> edits{
      {"files[].name[]", "../opt-000001-rank00000.safetensors", "own directory"},
      {"files[].name[]", "fp8opt-000002-rank00000.safetensors", "is missing"},
      {"tensors", bytes_of(0x7FFFFFFF), "too short"},
      {"ranks", bytes_of(0x7FFFFFFF), "too short"},
      {"tensors[].name", bytes_of(-1), "a length of -1"},
      {"tensors[].updates", "", "too short"},
      {"tensors[].shape[]", bytes_of(std::int64_t{1} << 60), "more than 2^48"},
      {"tensors[].shape[]", bytes_of(std::int64_t{201}), "another shape"},
      {"cuts[].end", bytes_of(std::int64_t{201}), "holds elements 0 to 201 of 200"},
      {"cuts[].begin", bytes_of(std::int64_t{1}), "inside a block"},
      {"cuts[].arrays[].dtype[]", "f32f12", "'f12', which this version does not know"},
      {"tensors[].pieces[].cut", bytes_of(1), "cut 1 of 1"},
      {"tensors[].pieces[].file", bytes_of(1), "in file 1 of 1"},
      {"tensors[].pieces[].offset", bytes_of(std::int64_t{-1}), "cannot hold"},
      {"tensors[].pieces[].offset", bytes_of(std::int64_t{9}), "no entry 'data'"},
      {"tensors[].pieces[].checksums", bytes_of(1), "1 checksums for 2 arrays"},
      {"user_data[].bytes", bytes_of(std::int64_t{1} << 40), "cannot hold"}};
  const auto sound = files_;
  for (const Edit& edit : edits) {
    files_ = sound->after_kill();
    edit_index([&](Columns& columns) { columns.at(edit[0]).bytes = edit[1]; });
    EXPECT_THAT([&] { read(); }, is_refused_for(edit[2])) << edit[2];
  }
  files_ = sound;
  edit_index([](Columns& columns) { columns.at("tensors[].updates").dtype = "F64"; });
  EXPECT_THAT([&] { read(); }, is_refused_for("no column 'tensors[].updates' of I64"));
}

// Its first cut is a bf16 weight with a byte of remainder, and two packed moments.
TEST_F(Damage, StoragesHaveToSuitTheirArrays) {
  const auto sound = copy_to_memory(data_path("checkpoint-v2-compact"));
  const auto expect_refusal = [&](const std::string& column, int array, const std::string& name,
                                  const std::string& cause) {
    files_ = sound->after_kill();
    edit_index([&](Columns& columns) {
      std::string& lengths = columns.at("cuts[].arrays[]." + column).bytes;
      std::size_t start = 0;
      for (int before = 0; before < array; ++before) start += lengths[4 * before];
      columns.at("cuts[].arrays[]." + column + "[]").bytes.replace(start, lengths[4 * array], name);
      lengths[4 * array] = static_cast<char>(name.size());
    });
    EXPECT_THAT([&] { read(); }, is_refused_for(cause)) << cause;
  };
  expect_refusal("storage", 0, "split_f16_8", "split_f16_8 storage is bf16");
  expect_refusal("storage", 0, "split_bf16", "cannot hold");
  expect_refusal("storage", 0, "split_bf16_4", "which this version does not know");
  expect_refusal("storage", 1, "none", "slot 1 has root_11 storage");
  expect_refusal("storage", 1, "root_11", "slot 0 has root_11 storage");
  expect_refusal("storage", 1, "scaled_i16", "a slot cannot have scaled_i16 storage");
  expect_refusal("storage", 2, "none", "slot 0 has direction_5 storage");
  expect_refusal("storage", 6, "direction_5", "a master cannot have direction_5 storage");
  expect_refusal("dtype", 1, "f16", "direction_5 storage is f16");
  expect_refusal("scaling", 2, "tensor", "root_11 storage is i16 with tensor scaling");

  files_ = sound->after_kill();
  edit_index([](Columns& columns) { columns.at("cuts[].arrays[].has_scale_inv").bytes[0] = 1; });
  EXPECT_THAT([&] { read(); }, is_refused_for("has a scale for the whole piece"));
  for (const auto& [offset, text] : {std::pair{-1.0F, "-1"}, {NAN, "nan"}, {INFINITY, "inf"}}) {
    files_ = sound->after_kill();
    edit_index([bytes = bytes_of(offset)](Columns& columns) {
      columns.at("tensors[].pieces[].root_offset").bytes.replace(0, bytes.size(), bytes);
    });
    EXPECT_THAT([&] { read(); }, is_refused_for(std::string("'bf16': a piece's root offset is ") + text));
  }
  files_ = sound;
  expect_refusals({{R"("kind": "variance")", R"("kind": "exact")", "not a momentum and a variance"}});
}

TEST_F(Damage, EveryPartOfACompactPieceIsChecked) {
  files_ = copy_to_memory(data_path("checkpoint-v2-compact"));
  const std::string path = "c/fp8opt-000001-rank00000.safetensors";
  const std::int64_t start = detail::SafetensorsReader(*files_, path).find("data")->offset;
  // The ends of the weight, the remainders, the words, the directions' scales and the roots' scales.
  for (const auto& [end, role] : {std::pair{2 * 4096, "master"},
                                  {3 * 4096, "master"},
                                  {5 * 4096, "m"},
                                  {5 * 4096 + 32, "m"},
                                  {5 * 4096 + 64, "v"}}) {
    files_->contents(path)[start + end - 1] ^= 1;
    EXPECT_THAT([&] { read(); }, is_refused_for(std::string("checksum of '") + role + "' of 'bf16'"));
    files_->contents(path)[start + end - 1] ^= 1;
  }
}

TEST_F(Damage, KeysAndColumnsFromALaterWriterAreIgnored) {
  edit_index([](Columns& columns) { columns["history[].added_later"] = {"F32", bytes_of(2.5F)}; });
  edit_manifest("\"scaler\":", R"("added_later": [1], "scaler":)");
  EXPECT_EQ(sample_step(files_, "c"), 7);
}

TEST_F(Damage, ASealedManifestOfVersion1StillHasToMakeSense) {
  files_ = copy_to_memory(data_path("checkpoint-v1"));
  const std::string data = "fp8opt-000001-rank00000.safetensors";
  expect_refusals({{data, "../" + data, "own directory"},
                   {data, "/" + data, "own directory"},
                   {data, "fp8opt-000002-rank00000.safetensors", "is missing"},
                   {"\"shape\": [64, 64]", "\"shape\": [1099511627776, 1099511627776]", "more than 2^48"},
                   {"\"shape\": [64, 64]", "\"shape\": [64, 65]", "another shape"},
                   {"\"end\": 4096", "\"end\": 4097", "holds elements 0 to 4097 of 4096"},
                   {"\"bytes\": 7,", "\"bytes\": 800000000000,", "cannot hold"},
                   {R"("dtype": "f16")", R"("dtype": "f12")", "does not know"},
                   {R"("dtype": "f16")", R"("dtype": "e4m3")", "do not fit 4096 elements"},
                   {R"("key": "matrix/v")", R"("key": "matrix/master")", "the checksum of 'v' of 'matrix'"},
                   {R"("key": "matrix/m")", R"("key": "other")", "no entry 'other'"},
                   {"\"file\": 0", "\"file\": 1", "in file 1 of 1"}});
  edit_manifest("\"optimizer\":", R"("added_later": [1], "optimizer":)");
  EXPECT_NO_THROW(read());
}

TEST_F(Damage, EveryEntryOfVersion1IsChecked) {
  files_ = copy_to_memory(data_path("checkpoint-v1"));
  const std::string path = "c/fp8opt-000001-rank00000.safetensors";
  const detail::SafetensorsReader file(*files_, path);
  for (const detail::SafetensorsEntry& entry : file.entries()) {
    for (const std::int64_t at : {entry.offset, entry.offset + entry.bytes - 1}) {
      files_->contents(path)[at] ^= 1;
      EXPECT_THAT([&] { read(); }, is_refused_for("is corrupt")) << entry.name;
      files_->contents(path)[at] ^= 1;
    }
  }
}

TEST_F(Damage, TheErrorTellsTruncationFromCorruption) {
  std::string& data = files_->contents("c/fp8opt-000001-rank00000.safetensors");
  data.back() ^= 1;
  EXPECT_THAT([&] { read(); }, is_refused_for("the checksum of 'm' of 'w'"));
  data.pop_back();
  EXPECT_THAT([&] { read(); }, is_refused_for("is truncated"));
  files_->contents("c/fp8opt-000001-index.safetensors").back() ^= 1;
  EXPECT_THAT([&] { read(); }, is_refused_for("index.safetensors' is corrupt"));
  std::string& manifest = files_->contents("c/manifest.json");
  manifest[200] ^= 1;
  EXPECT_THAT([&] { read(); }, is_refused_for("corrupt or was edited"));
  manifest.resize(300);
  EXPECT_THAT([&] { read(); }, is_refused_for("is truncated"));
}

}  // namespace
}  // namespace fp8opt::test
