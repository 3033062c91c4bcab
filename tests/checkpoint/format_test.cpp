#include <gmock/gmock.h>
#include <sys/stat.h>

#include <numeric>
#include <random>

#include "base/text.h"
#include "checkpoint/format/manifest_json.h"
#include "checkpoint/reshard/transfer.h"
#include "tests/checkpoint/memory_file_system.h"
#include "tests/checkpoint/sample.h"
#include "tests/checkpoint/scratch.h"

namespace fp8opt::test {
namespace {

using detail::SafetensorsReader;
using testing::HasSubstr;

auto refused(const std::string& cause) { return testing::ThrowsMessage<CheckpointError>(HasSubstr(cause)); }

std::string with_length(const std::string& header, std::uint64_t length) {
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

SafetensorsReader open_bytes(MemoryFileSystem& files, const std::string& bytes) {
  files.remove("file");
  files.write_file("file", bytes);
  return {files, "file"};
}

// The values come from the Python package xxhash.
TEST(Checksum, IsXxh3HoweverTheBytesAreCut) {
  EXPECT_EQ(detail::checksum_of(""), 0x2d06800538d394c2U);
  EXPECT_EQ(detail::checksum_of("abc"), 0x78af5f94892f3950U);
  const std::string text(5000, 'x');
  detail::Checksum pieces;
  pieces.add(text.data(), 777);
  pieces.add(text.data() + 777, text.size() - 777);
  EXPECT_EQ(pieces.take(), detail::checksum_of(text));
}

TEST(Safetensors, WritesThePublishedLayoutWithEveryEntryAligned) {
  MemoryFileSystem files;
  const auto file = files.create("file");
  detail::SafetensorsWriter writer(*file, {{"a", "U8", {3}}, {"b", "F32", {}}, {"c", "I64", {0, 2}}},
                                   {{"k", "v"}});
  writer.append(0, "x", 1);
  writer.append(1, "WXYZ", 4);
  EXPECT_THROW(writer.finish(), ArgumentError);
  writer.append(0, "yz", 2);
  EXPECT_THROW(writer.append(0, "!", 1), ArgumentError);
  writer.finish();
  std::string header = R"({"__metadata__":{"k":"v"},"a":{"data_offsets":[4,7],"dtype":"U8","shape":[3]},)"
                       R"("b":{"data_offsets":[0,4],"dtype":"F32","shape":[]},)"
                       R"("c":{"data_offsets":[0,0],"dtype":"I64","shape":[0,2]}})";
  header.resize(detail::round_up(std::ssize(header), 8), ' ');
  EXPECT_EQ(files.contents("file"), with_length(header, header.size()) + "WXYZxyz");

  const SafetensorsReader reader(files, "file");
  std::string bytes(2, ' ');
  reader.read(*reader.find("a"), 1, bytes.data(), 2);
  EXPECT_EQ(bytes, "yz");
  EXPECT_EQ(reader.metadata().at("k"), "v");
  EXPECT_EQ(reader.find("d"), nullptr);
  EXPECT_THROW(reader.read(*reader.find("a"), 2, bytes.data(), 2), ArgumentError);
}

TEST(Safetensors, KeepsTheGivenOrderSoThatLargeEntriesNeedNotWait) {
  MemoryFileSystem files;
  const auto file = files.create("file");
  constexpr std::int64_t kLarge = 1 << 20;
  detail::SafetensorsWriter writer(
      *file, {{"odd", "U8", {1}}, {"codes", "F8_E4M3", {kLarge}}, {"scale", "F32", {}}});
  writer.append(0, "o", 1);
  writer.append(2, "ssss", 4);
  const std::string codes(kLarge / 2, 'c');
  writer.append(1, codes.data(), codes.size());
  EXPECT_TRUE(files.contents("file").ends_with(codes));
  writer.append(1, codes.data(), codes.size());
  writer.finish();
  EXPECT_TRUE(files.contents("file").ends_with(codes + codes + "sssso"));
}

TEST(Safetensors, NamesWhatIsWrongWithAHeader) {
  MemoryFileSystem files;
  const auto entry = [](const std::string& dtype, const std::string& shape, const std::string& offsets) {
    return fmt::format(R"({{"a":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", dtype, shape, offsets);
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"nonsense", "not JSON"},
      {"{} x", "not JSON"},
      {"[]", "not an object"},
      {std::string(100'000, '['), "nests deeper"},
      {R"({"a":1})", "no 'dtype'"},
      {R"({"__metadata__":{"k":1}})", "not a string"},
      {entry("F128", "[1]", "[0,4]"), "unknown type"},
      {entry("F32", "[-1]", "[0,4]"), "other than a size"},
      {entry("F32", "[4294967296,4294967296]", "[0,4]"), "more than 2^48"},
      {entry("F32", "[1]", "[0,18446744073709551615]"), "other than a size"},
      {entry("F32", "[2]", "[0,4]"), "do not span"},
      {entry("F32", "[2]", "[0,8]"), "truncated"},
      {entry("U8", "[3]", "[1,4]"), "gap"},
      {entry("U8", "[3]", "[0,3]"), "follow its last tensor"}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { open_bytes(files, with_length(each.first, each.first.size()) + "1234"); },
                refused(each.second));
  }
  EXPECT_THAT([&] { open_bytes(files, "abc"); }, refused("truncated"));
  EXPECT_THAT([&] { open_bytes(files, with_length("{}", 1ULL << 63)); }, refused("the limit is"));
}

TEST(Limits, AHugeManifestOrAPipeIsRefusedUnread) {
  const Scratch scratch;
  const auto files = detail::make_posix_file_system();
  write_file(scratch / "manifest.json", "");
  std::filesystem::resize_file(scratch / "manifest.json", detail::kMaxManifestBytes + 1);
  EXPECT_THAT([&] { read_manifest(scratch / ""); }, refused("the limit is"));
  ASSERT_EQ(mkfifo((scratch / "pipe").c_str(), 0600), 0);
  EXPECT_THAT([&] { files->open(scratch / "pipe"); },
              testing::ThrowsMessage<IoError>(HasSubstr("not a regular file")));
}

TEST(HostChunk, GivesTheValuesOfFourBitCodesWithoutTheirScales) {
  detail::HostChunk chunk;
  chunk.reset({.rows = 1, .cols = 4, .dtype = DType::e2m1, .scaling = Scaling::nvfp4_1x16}, {0, 4});
  chunk.codes = {0x71, 0xF2};
  EXPECT_THAT(chunk.decode_codes(), testing::ElementsAre(0.5F, 6.0F, 1.0F, -6.0F));
}

// A random box or flat range of a 4 x 5 x 6 tensor, and the whole index of each of its elements.
std::pair<detail::Region, std::vector<std::int64_t>> random_region(std::mt19937& random) {
  const std::vector<std::int64_t> whole{4, 5, 6};
  Place place{whole};
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> indices;
  if (random() % 3 == 0) {
    place.flat_offset = static_cast<std::int64_t>(random() % 60);
    shape = {static_cast<std::int64_t>(random() % 60)};
    indices.resize(shape[0]);
    std::iota(indices.begin(), indices.end(), place.flat_offset);
  } else {
    for (const std::int64_t extent : whole) {
      place.offsets.push_back(static_cast<std::int64_t>(random() % 3));
      shape.push_back(1 + static_cast<std::int64_t>(random() % (extent - place.offsets.back())));
    }
    for (std::int64_t index = 0; index < 120; ++index) {
      const std::array<std::int64_t, 3> at{index / 30, index / 6 % 5, index % 6};
      const auto inside = [&](int dim) {
        return at[dim] >= place.offsets[dim] && at[dim] < place.offsets[dim] + shape[dim];
      };
      if (inside(0) && inside(1) && inside(2)) indices.push_back(index);
    }
  }
  const detail::Range range{static_cast<std::int64_t>(random() % (indices.size() / 3 + 1)),
                            std::ssize(indices)};
  return {{detail::make_placement(shape, place, "it"), range}, indices};
}

TEST(Overlap, AgreesWithComparingEveryPair) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const auto [a, a_indices] = random_region(random);
    const auto [b, b_indices] = random_region(random);
    std::vector<std::pair<std::int64_t, std::int64_t>> expected;
    for (std::int64_t i = a.range.begin; i < a.range.end; ++i) {
      for (std::int64_t j = b.range.begin; j < b.range.end; ++j) {
        if (a_indices[i] == b_indices[j]) expected.emplace_back(i, j);
      }
    }
    std::vector<std::pair<std::int64_t, std::int64_t>> found;
    for_each_overlap(a, b, [&](std::int64_t i, std::int64_t j, std::int64_t count) {
      for (std::int64_t k = 0; k < count; ++k) found.emplace_back(i + k, j + k);
    });
    ASSERT_EQ(found, expected) << "trial " << trial;
  }
}

}  // namespace
}  // namespace fp8opt::test
