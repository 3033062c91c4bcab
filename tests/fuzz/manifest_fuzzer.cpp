// A manifest of any version or an index, sealed anew so that it gets past its checksum, is either refused
// with a CheckpointError, or everything that it describes can be read from a fixture's data files.
#include <algorithm>

#include "checkpoint/format/index.h"
#include "checkpoint/format/merge.h"
#include "checkpoint/memory_file.h"
#include "checkpoint/reshard/transfer.h"
#include "tests/checkpoint/sealing.h"

namespace fp8opt::detail {
namespace {

// Checksums come last, because they would stop a changed format from ever being decoded.
void read_all(const CheckpointReader& reader) {
  const Manifest& manifest = reader.manifest();
  for (const TensorRecord& tensor : manifest.tensors) {
    for (std::size_t role = 0; role < manifest.roles(tensor).size(); ++role) {
      reader.scan(tensor, role, [](const Piece& /*piece*/, HostChunk& chunk) { chunk.decode(); });
      const Cut start{tensor.shape, {}, {0, std::min<std::int64_t>(tensor.size(), 300)}};
      if (!covers(tensor, region_of(start))) continue;
      ArrayTransfer(reader, tensor, role, start, start.layout({})).run({}, [](const HostChunk& /*chunk*/) {});
    }
  }
  reader.verify_all(1);
}

// What was accepted is accepted again as today's writer puts it, so an error here is not caught.
void write_again(Manifest manifest) {
  manifest.index.name = "fp8opt-000001-index.safetensors";
  Manifest copy = parse_manifest(manifest_text(manifest), "the copy");
  read_index(std::make_shared<MemoryFile>(index_bytes(manifest)), "the copy", copy);
  validate_manifest(copy, "the copy");
}

std::shared_ptr<test::MemoryFileSystem> checkpoint_with(const std::string& input) {
  static const auto kVersion1 = test::copy_to_memory(FP8OPT_TEST_DATA "/checkpoint-v1");
  static const auto kTwoRanks = test::copy_to_memory(FP8OPT_TEST_DATA "/checkpoint-v1-ranks");
  static const auto kVersion2 = test::copy_to_memory(FP8OPT_TEST_DATA "/checkpoint-v2");
  static const auto kCompact = test::copy_to_memory(FP8OPT_TEST_DATA "/checkpoint-v2-compact");
  const auto has = [&](std::string_view text) { return input.find(text) != std::string::npos; };
  const auto& version2 = has("compact") || has("root_offset") ? kCompact : kVersion2;
  auto files = (!has("\"version\": 1") ? version2 : has("rank00001") ? kTwoRanks : kVersion1)->after_kill();
  if (looks_like_manifest(input)) {
    files->contents("c/manifest.json") = test::resealed(input);
  } else if (!has("\"version\": 1")) {
    test::replace_index(*files, "c", input);
  }
  return files;
}

void try_input(const std::string& input) {
  const auto files = checkpoint_with(input);
  std::optional<CheckpointReader> reader;
  try {
    read_all(reader.emplace(files, "c"));
  } catch (const CheckpointError&) {
    if (!reader) return;
  }
  write_again(reader->manifest());
}

}  // namespace
}  // namespace fp8opt::detail

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fp8opt::detail::try_input({data, data + size});
  return 0;
}
