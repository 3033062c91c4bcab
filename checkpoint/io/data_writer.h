// Writes one rank's data file, and completes the manifest that describes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/format/checksum.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/io/commit.h"
#include "checkpoint/io/host_chunk.h"

namespace fp8opt::detail {

// The one entry of a data file.
inline constexpr std::string_view kDataKey = "data";

// Declares bytes that DataWriter::write will bring; absent if there are none.
std::optional<Blob> blob_for(std::string_view bytes);

// Blobs and pieces lie in the order in which they come, and each learns its place and its checksums.
class DataWriter {
 public:
  // The manifest has this rank's file alone, the cuts of its pieces, and the sizes of its other blobs.
  DataWriter(OutputFile& file, Manifest& manifest, int rank);

  void write(std::optional<Blob>& blob, std::string_view bytes);
  // The next chunk of an array. A piece's arrays come in order, with nothing between them.
  void write(Piece& piece, std::size_t role, const HostChunk& chunk);
  // A split master's chunks come a second time, for their remainders, which are too many to hold back.
  void write_remainders(Piece& piece, const HostChunk& chunk);

  // Checks that everything has come, and finishes the file.
  void finish() { writer_.finish(); }

 private:
  void append(const void* data, std::size_t bytes);
  void finish_array(Piece& piece, std::size_t role);

  int rank_;
  SafetensorsWriter writer_;
  std::int64_t offset_ = 0;
  Checksum checksum_;
  std::vector<std::uint8_t> scales_;  // of the array whose codes are being written
};

// A whole save by one process. `fill` writes everything that the manifest declares.
void write_checkpoint(const std::shared_ptr<FileSystem>& files, const Destination& destination,
                      Manifest& manifest, const std::function<void(DataWriter&)>& fill);

}  // namespace fp8opt::detail
