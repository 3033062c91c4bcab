// Joins what each rank has to say into one manifest.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {

// What a rank sends of the pieces that it has written: its own index.
std::string index_bytes(const Manifest& manifest);
// And of those that it only has a replica of: sixteen bytes each, which say where one lies and what it holds.
std::string piece_digests(const Manifest& manifest);

// Adds to rank 0's manifest. All indexes come, in rank order, before the first digests.
class ManifestMerge {
 public:
  explicit ManifestMerge(Manifest& manifest);

  void add_index(std::string bytes);
  // Marks the tensors that have a piece whose digest differs from the replica's.
  void add_digests(std::string_view bytes);

 private:
  struct Saved {
    std::uint64_t place;
    std::uint64_t contents;
    TensorRecord* tensor;
  };

  Manifest& manifest_;
  std::map<TensorKey, std::size_t> index_of_;
  std::vector<Saved> saved_;  // sorted by place
};

}  // namespace fp8opt::detail
