// A file is either refused with a CheckpointError, or every entry of it can be read.
#include <algorithm>
#include <cstring>

#include "checkpoint/format/safetensors.h"
#include "tests/checkpoint/memory_file_system.h"

namespace {

void read_all(const std::string& bytes) {
  fp8opt::test::MemoryFileSystem files;
  files.write_file("file", bytes);
  try {
    const fp8opt::detail::SafetensorsReader reader(files, "file");
    for (const auto& entry : reader.entries()) {
      std::string data(entry.bytes, '\0');
      reader.read(*reader.find(entry.name), 0, data.data(), data.size());
    }
  } catch (const fp8opt::CheckpointError&) {
    return;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::string bytes(data, data + size);
  read_all(bytes);

  // Again with a length that fits the header, which a mutation would seldom keep.
  const std::size_t header_end = bytes.find("}}");
  if (header_end == std::string::npos || header_end < sizeof(std::uint64_t)) return 0;
  const std::uint64_t length =
      std::min(bytes.find_first_not_of("} ", header_end), bytes.size()) - sizeof length;
  std::memcpy(bytes.data(), &length, sizeof length);
  read_all(bytes);
  return 0;
}
