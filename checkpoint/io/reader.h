// Reads any part of a checkpoint in bounded memory. Threads may share a reader.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/errors.h"
#include "checkpoint/file_system.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/io/host_chunk.h"

namespace fp8opt::detail {

// Told of each range of bytes that is done, from any thread.
using OnProgress = std::function<void(std::int64_t)>;

// Arrays whose checksums are to be checked.
class Selection {
 public:
  struct Arrays {
    const TensorRecord* tensor;
    const Piece* piece;
    std::uint8_t first_role;
    std::uint8_t end_role;
  };

  // The first `roles` arrays of the piece, or of every piece.
  void add(const TensorRecord& tensor, const Piece& piece, std::size_t roles = kMaxArrays);
  void add(const TensorRecord& tensor, std::size_t roles = kMaxArrays);

  std::int64_t bytes() const { return bytes_; }
  std::vector<Arrays> take() { return std::move(arrays_); }

 private:
  std::vector<Arrays> arrays_;
  std::int64_t bytes_ = 0;
};

// A call that fails after a writer has replaced the checkpoint throws ReplacedError, and names no damage.
class CheckpointReader {
 public:
  // Checks the manifest and the index. Data is checked by verify().
  CheckpointReader(std::shared_ptr<FileSystem> files, std::string directory);

  const std::string& path() const { return directory_; }
  const Manifest& manifest() const { return manifest_; }
  // Tells one save from another.
  std::uint64_t identity() const { return identity_; }

  // By its name or an alias; null if there is none.
  const TensorRecord* find(const TensorKey& key) const;

  // Throws CheckpointError unless each array is there and has its checksum. It opens their files first and
  // keeps them, because on a local disk an open file outlives the next save.
  void verify(Selection selection, int threads = 0, const OnProgress& on_progress = {}) const;
  // The same for all of the data.
  void verify_all(int threads = 0, const OnProgress& on_progress = {}) const;

  // Verified. Empty for an absent blob.
  std::string read_bytes(const std::optional<Blob>& blob) const;

  // An array's own bytes for an aligned range within the piece's. Role 0 is the master.
  void read_stored(const Piece& piece, std::size_t role, Range range, HostChunk& chunk) const;
  // All that it takes to decode that range, which for a packed moment lies in both arrays.
  void read_chunk(const Piece& piece, std::size_t role, Range range, HostChunk& chunk) const;

  // Every chunk of the array, piece by piece.
  void scan(const TensorRecord& tensor, std::size_t role,
            const std::function<void(const Piece&, HostChunk&)>& visit) const;

 private:
  template <class Work>
  auto unless_replaced(const Work& work) const;
  void require_current() const;
  void open_index();
  std::unique_ptr<InputFile> open_listed(const std::string& name, std::int64_t bytes) const;
  std::shared_ptr<const SafetensorsReader> contents_of(int file) const;
  void read(int file, std::int64_t offset, void* data, std::size_t bytes) const;
  void read_packed(const Piece& piece, Range range, PackedMoments& packed) const;
  void add_checked_parts(const Blob& blob, std::vector<Blob>& parts) const;
  void verify(const Selection::Arrays& arrays, const OnProgress& on_progress) const;
  [[noreturn]] void fail_checksum(const Blob& blob, std::string_view what, std::uint64_t checksum) const;

  std::shared_ptr<FileSystem> files_;
  std::string directory_;
  std::uint64_t identity_ = 0;
  Manifest manifest_;
  std::map<std::pair<std::string_view, std::int64_t>, const TensorRecord*> by_key_;

  mutable std::mutex mutex_;
  mutable std::map<int, std::shared_ptr<const SafetensorsReader>> kept_files_;
  mutable std::map<int, std::shared_ptr<const SafetensorsReader>> passing_files_;
};

// Calls `read`, and again each time that a writer has replaced a checkpoint under it.
template <class Read>
auto reading_again_if_replaced(const Read& read) {
  constexpr int kAttempts = 16;
  for (int attempt = 1;; ++attempt) {
    try {
      return read();
    } catch (const ReplacedError&) {
      if (attempt == kAttempts) throw;
    }
  }
}

}  // namespace fp8opt::detail
