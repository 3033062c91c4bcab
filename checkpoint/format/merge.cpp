#include "checkpoint/format/merge.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>

#include "checkpoint/format/checksum.h"
#include "checkpoint/format/index.h"
#include "checkpoint/memory_file.h"

namespace fp8opt::detail {
namespace {

struct Digest {
  std::uint64_t place;
  std::uint64_t contents;
};

template <class Words>
std::string_view bytes_of(const Words& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof words[0]};
}

Digest digest_of(const TensorRecord& tensor, const Piece& piece) {
  const std::array<std::uint64_t, 3> place{checksum_of(tensor.name),
                                           static_cast<std::uint64_t>(tensor.expert),
                                           checksum_of(bytes_of(piece.cut->key()))};
  const std::array<std::uint64_t, 4> contents{
      static_cast<std::uint64_t>(tensor.counts.updates), std::bit_cast<std::uint32_t>(piece.scale_inv),
      std::bit_cast<std::uint32_t>(piece.root_offset), checksum_of(bytes_of(piece.checksums))};
  return {checksum_of(bytes_of(place)), checksum_of(bytes_of(contents))};
}

// Each rank counts the overflows of its own elements, and the largest count is the nearest to the tensor's.
void merge_tensor(TensorRecord& tensor, TensorRecord& other) {
  tensor.counts.updates = std::max(tensor.counts.updates, other.counts.updates);
  tensor.counts.overflows = std::max(tensor.counts.overflows, other.counts.overflows);
  std::ranges::move(other.pieces, std::back_inserter(tensor.pieces));
  for (const std::string& alias : other.aliases) {
    if (std::ranges::count(tensor.aliases, alias) == 0) tensor.aliases.push_back(alias);
  }
}

}  // namespace

std::string index_bytes(const Manifest& manifest) {
  MemoryFile file;
  write_index(manifest, file);
  return file.take();
}

std::string piece_digests(const Manifest& manifest) {
  std::string bytes;
  for (const TensorRecord& tensor : manifest.tensors) {
    for (const Piece& piece : tensor.pieces) bytes += bytes_of(std::array{digest_of(tensor, piece)});
  }
  return bytes;
}

ManifestMerge::ManifestMerge(Manifest& manifest) : manifest_(manifest) {
  for (const TensorRecord& tensor : manifest.tensors) index_of_.emplace(tensor.key(), index_of_.size());
}

void ManifestMerge::add_index(std::string bytes) {
  Manifest other;
  read_index(std::make_shared<MemoryFile>(std::move(bytes)), "a rank's index", other);
  std::ranges::move(other.ranks, std::back_inserter(manifest_.ranks));
  std::ranges::move(other.files, std::back_inserter(manifest_.files));
  for (TensorRecord& tensor : other.tensors) {
    const auto [entry, is_new] = index_of_.try_emplace(tensor.key(), manifest_.tensors.size());
    if (is_new) {
      manifest_.tensors.push_back(std::move(tensor));
    } else {
      merge_tensor(manifest_.tensors[entry->second], tensor);
    }
  }
}

void ManifestMerge::add_digests(std::string_view bytes) {
  if (!bytes.empty() && saved_.empty()) {
    for (TensorRecord& tensor : manifest_.tensors) {
      for (const Piece& piece : tensor.pieces) {
        const Digest digest = digest_of(tensor, piece);
        saved_.push_back({digest.place, digest.contents, &tensor});
      }
    }
    std::ranges::sort(saved_, {}, &Saved::place);
  }
  for (Digest digest{}; bytes.size() >= sizeof digest; bytes.remove_prefix(sizeof digest)) {
    std::memcpy(&digest, bytes.data(), sizeof digest);
    const auto found = std::ranges::lower_bound(saved_, digest.place, {}, &Saved::place);
    if (found != saved_.end() && found->place == digest.place && found->contents != digest.contents) {
      found->tensor->drifted = true;
    }
  }
}

}  // namespace fp8opt::detail
