// Streaming access to any safetensors file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_system.h"
#include "fp8opt/tensor.h"

namespace fp8opt::detail {

inline constexpr std::int64_t kMaxSafetensorsHeader = 100'000'000;  // as in the Python library

struct SafetensorsEntry {
  std::string name;
  std::string dtype;  // as the format spells it: "F32", "BF16", "F8_E4M3", "U8", "I64" and so on
  std::vector<std::int64_t> shape;

  // The reader and the writer fill these in.
  std::int64_t offset = 0;  // in the file
  std::int64_t bytes = 0;
};

using SafetensorsMetadata = std::map<std::string, std::string>;

// "U8" for the formats that Python cannot open under a name of their own.
std::string safetensors_dtype(DType dtype);
std::optional<DType> dtype_from_safetensors(std::string_view name);

class SafetensorsReader {
 public:
  // Throws CheckpointError if the header is malformed or does not account for exactly the file's bytes.
  SafetensorsReader(std::shared_ptr<const InputFile> file, const std::string& path);
  SafetensorsReader(FileSystem& files, const std::string& path) : SafetensorsReader(files.open(path), path) {}

  // Sorted by name.
  const std::vector<SafetensorsEntry>& entries() const { return entries_; }
  const SafetensorsEntry* find(std::string_view name) const;
  const SafetensorsMetadata& metadata() const { return metadata_; }

  // `offset` counts from the entry's first byte. Threads may call it together.
  void read(const SafetensorsEntry& entry, std::int64_t offset, void* data, std::size_t bytes) const;

 private:
  std::shared_ptr<const InputFile> file_;
  std::vector<SafetensorsEntry> entries_;
  SafetensorsMetadata metadata_;
};

// Writes the file front to back. Its entries lie in the order given, except that those whose size would
// misalign the rest come last. They may be filled in any order, but early bytes wait in memory.
class SafetensorsWriter {
 public:
  SafetensorsWriter(OutputFile& file, std::vector<SafetensorsEntry> entries,
                    const SafetensorsMetadata& metadata = {});

  // In the order given.
  const std::vector<SafetensorsEntry>& entries() const { return entries_; }
  // Their indices, as they lie in the file.
  const std::vector<std::size_t>& order() const { return order_; }
  std::int64_t file_bytes() const { return file_bytes_; }

  void append(std::size_t entry, const void* data, std::size_t bytes);

  // Checks that every entry is full, and finishes the file.
  void finish();

 private:
  void put(const void* data, std::size_t bytes);
  void pass_full_entries();

  OutputFile& file_;
  std::vector<SafetensorsEntry> entries_;
  std::vector<std::size_t> order_;
  std::size_t turn_ = 0;  // in order_
  std::vector<std::int64_t> received_;
  std::map<std::size_t, std::string> early_;
  std::string buffer_;
  std::int64_t file_bytes_ = 0;
};

}  // namespace fp8opt::detail
