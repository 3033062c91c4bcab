// Which elements of a tensor a piece holds, and in which formats. Alike layers and experts share one cut,
// which leaves a piece only its position in a file and its checksums.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/parameter.h"

namespace fp8opt::detail {

// A master or a slot, as it was kept in memory: its codes, and then its remainders or its block scales.
struct ArrayFormat {
  DType dtype = DType::f32;
  Scaling scaling = Scaling::tensor_pow2;
  bool has_scale_inv = false;    // only a master may
  Storage kept = Storage::none;  // of state that is not plain codes

  // CutPool fills these in.
  std::int64_t offset = 0;  // from the piece's
  std::int64_t code_bytes = 0;
  std::int64_t remainder_bytes = 0;
  std::int64_t scale_bytes = 0;

  std::int64_t bytes() const { return code_bytes + remainder_bytes + scale_bytes; }
  bool is_packed() const { return is_among(kept, kPackedStorages); }
  bool is_split() const { return is_among(kept, kSplitStorages); }
};

// The arrays of Adam's packed moments. The first has the words, and each has its own block scales.
inline constexpr std::size_t kDirectionRole = 1;
inline constexpr std::size_t kRootRole = 2;

// How an index spells ArrayFormat::kept.
std::string_view name_of(Storage kept);
std::optional<Storage> storage_named(std::string_view name);

// The format in which an array of this layout is saved.
ArrayFormat format_like(Storage storage);
ArrayFormat format_like(const TensorRef& layout);

// The elements `range` of a tensor of `shape`, which lies at `place` in the whole one.
struct Cut {
  std::vector<std::int64_t> shape;
  Place place{};
  Range range{};
  std::vector<ArrayFormat> arrays{};  // the master, then the slots
  Placement placement{};              // CutPool fills it in

  const std::vector<std::int64_t>& whole_shape() const {
    return place.whole_shape.empty() ? shape : place.whole_shape;
  }
  bool has_packed_moments() const { return arrays.size() > kRootRole && arrays[kRootRole].is_packed(); }
  std::int64_t bytes() const { return arrays.back().offset + arrays.back().bytes(); }

  // An array's format with the cut's rows and columns, and no memory.
  TensorRef layout(const ArrayFormat& array) const;

  // Equal for equal cuts.
  std::vector<std::int64_t> key() const;
};

class CutPool {
 public:
  // The one copy of such a cut, completed. Throws ArgumentError if its fields disagree.
  const std::shared_ptr<const Cut>& share(Cut cut);

 private:
  std::map<std::vector<std::int64_t>, std::shared_ptr<const Cut>> cuts_;
};

}  // namespace fp8opt::detail
