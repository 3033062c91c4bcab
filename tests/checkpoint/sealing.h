// For tests that edit a checkpoint, and have to get past its checksums.
#pragma once

#include <algorithm>
#include <string>

#include "base/text.h"
#include "checkpoint/format/checksum.h"
#include "checkpoint/format/manifest_json.h"
#include "tests/checkpoint/memory_file_system.h"
#include "tests/checkpoint/scratch.h"

namespace fp8opt::test {

inline std::string resealed(std::string manifest) {
  manifest.resize(std::min(manifest.rfind("\n\"checksum\""), manifest.size()));
  manifest += '\n';
  return manifest + fmt::format("\"checksum\": \"{:016x}\"\n}}\n", detail::checksum_of(manifest));
}

inline void replace_index(MemoryFileSystem& files, const std::string& directory, const std::string& bytes) {
  std::string& text = files.contents(directory + "/manifest.json");
  detail::Manifest manifest = detail::parse_manifest(text, "it");
  files.contents(directory + "/" + manifest.index.name) = bytes;
  manifest.index = {manifest.index.name, std::ssize(bytes), detail::checksum_of(bytes)};
  text = manifest_text(manifest);
}

// A file system whose directory "c" is a copy of this one.
inline std::shared_ptr<MemoryFileSystem> copy_to_memory(const std::string& directory) {
  auto files = std::make_shared<MemoryFileSystem>();
  files->make_directory("c");
  for (const std::string& name : names_in(directory))
    files->write_file("c/" + name, read_file(directory + "/" + name));
  return files;
}

}  // namespace fp8opt::test
