#include "checkpoint/reshard/transfer.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

// Widens a range of the cut to whole blocks.
Range aligned(const Cut& cut, Range range, std::int64_t alignment) {
  const std::int64_t origin = cut.range.begin;
  return {origin + (range.begin - origin) / alignment * alignment,
          std::min(origin + round_up(range.end - origin, alignment), cut.range.end)};
}

bool same_cut(const Cut& a, const Cut& b) {
  const bool both_whole = a.place.whole_shape.empty() && b.place.whole_shape.empty();
  return a.shape == b.shape &&
         (both_whole || (a.place.offsets == b.place.offsets && a.place.flat_offset == b.place.flat_offset));
}

// As read_floats, where decode(format, chunk) points to a chunk's values.
template <class Decode>
void gather_values(const CheckpointReader& reader, const TensorRecord& tensor, std::size_t role,
                   const Region& wanted, float* values, const Decode& decode) {
  HostChunk chunk;
  std::int64_t filled = 0;
  for (const Piece& piece : tensor.pieces) {
    const Cut& cut = *piece.cut;
    const Region stored = region_of(cut).within(wanted);
    if (stored.range.empty()) continue;
    const std::int64_t alignment = granule_of(cut.layout(cut.arrays.at(role)));
    for (const Range range : chunks_of(aligned(cut, stored.range, alignment), alignment)) {
      const float* decoded = nullptr;
      for_each_overlap(
          {stored.placement, range}, wanted, [&](std::int64_t from, std::int64_t to, std::int64_t count) {
            if (decoded == nullptr) {
              reader.read_chunk(piece, role, range, chunk);
              decoded = decode(cut.arrays[role], chunk);
            }
            std::copy_n(decoded + (from - range.begin), count, values + (to - wanted.range.begin));
            filled += count;
          });
    }
  }
  if (filled != wanted.range.size()) {
    fail<CheckpointError>(
        "{} holds {} of the {} elements wanted of {}; the ranks that saved it had only part of that tensor",
        quote(reader.path()), filled, wanted.range.size(), quote(label_of(tensor.key())));
  }
}

}  // namespace

ArrayTransfer::ArrayTransfer(const CheckpointReader& reader, const TensorRecord& tensor, std::size_t role,
                             const Cut& target, const TensorRef& layout)
    : reader_(reader),
      tensor_(tensor),
      role_(role),
      target_(target),
      layout_(layout),
      verbatim_(find_verbatim()),
      kept_scale_inv_(find_kept_scale_inv()) {}

// Whether an element has the same index, and so the same block, in both. Rows at the end change neither.
bool ArrayTransfer::lines_up(const Cut& saved) const {
  if (saved.whole_shape() == target_.whole_shape()) return same_cut(saved, target_);
  if (saved.shape.empty() || target_.shape.empty()) return false;
  if (has_matrix_blocks(layout_.scaling) && saved.shape.back() != target_.shape.back()) return false;
  if (saved.placement.width == 0 && target_.placement.width == 0)
    return saved.placement.base == target_.placement.base;
  return !saved.place.offsets.empty() && saved.place.offsets == target_.place.offsets &&
         std::equal(saved.shape.begin() + 1, saved.shape.end(), target_.shape.begin() + 1,
                    target_.shape.end());
}

bool ArrayTransfer::same_format(const Piece& piece) const {
  const ArrayFormat& array = piece.cut->arrays.at(role_);
  const ArrayFormat wanted = format_like(layout_);
  return array.dtype == wanted.dtype && array.scaling == wanted.scaling &&
         array.has_scale_inv == wanted.has_scale_inv &&
         piece.cut->layout(array).storage() == layout_.storage();
}

std::vector<const Piece*> ArrayTransfer::find_verbatim() const {
  std::vector<const Piece*> found;
  for (const Piece& piece : tensor_.pieces) {
    if (!overlap(piece.cut->range, target_.range).empty() && lines_up(*piece.cut)) found.push_back(&piece);
  }
  std::ranges::sort(found, {}, [](const Piece* piece) { return piece->cut->range.begin; });
  std::int64_t reached = target_.range.begin;
  for (const Piece* piece : found) {
    const Range shared = overlap(piece->cut->range, target_.range);
    const bool same_scale = is_among(layout_.kept, kPackedStorages)
                                ? piece->root_offset == found.front()->root_offset
                                : piece->scale_inv_of(role_) == found.front()->scale_inv_of(role_);
    if (!same_format(*piece) || !same_scale || shared.begin != reached) return {};
    reached = shared.end;
  }
  if (reached != target_.range.end) return {};
  return found;
}

std::optional<float> ArrayTransfer::find_kept_scale_inv() const {
  if (!verbatim_.empty()) return verbatim_.front()->scale_inv_of(role_);
  std::optional<float> common;
  for (const Piece& piece : tensor_.pieces) {
    const std::optional<float> scale_inv = piece.scale_inv_of(role_);
    if (!same_format(piece) || (common && common != scale_inv)) return std::nullopt;
    common = scale_inv;
  }
  return common;
}

std::optional<float> ArrayTransfer::kept_root_offset() const {
  if (!verbatim_.empty()) return verbatim_.front()->root_offset;
  for (const Piece& piece : tensor_.pieces) {
    if (same_format(piece) && reads(piece)) return piece.root_offset;
  }
  return std::nullopt;
}

bool ArrayTransfer::reads(const Piece& piece) const {
  const bool needs_amax = layout_.scale_inv != nullptr && !kept_scale_inv_;
  return needs_amax || overlap_size(region_of(*piece.cut), region_of(target_)) != 0;
}

float ArrayTransfer::amax() const {
  float largest = 0;
  reader_.scan(tensor_, role_, [&](const Piece& /*piece*/, HostChunk& chunk) {
    for (const float value : chunk.decode()) largest = std::max(largest, std::abs(value));
  });
  return largest;
}

void ArrayTransfer::copy(Range wanted, const Deliver& deliver) const {
  HostChunk chunk;
  for (const Piece* piece : verbatim_) {
    for (const Range range : chunks_of(overlap(piece->cut->range, wanted), granule_of(layout_))) {
      reader_.read_stored(*piece, role_, range, chunk);
      deliver(chunk);
    }
  }
}

void ArrayTransfer::convert(const Encoding& encoding, Range wanted, const Deliver& deliver) const {
  // A split master's weight is already a nearest one. Rounding it again would break ties another way.
  const auto decode = [&](const ArrayFormat& array, HostChunk& chunk) {
    const bool wants_weight = array.is_split() && layout_.storage() == plain_storage(array.dtype);
    return (wants_weight ? chunk.decode_codes() : chunk.decode()).data();
  };
  HostChunk chunk;
  std::vector<float> values;
  for (const Range range : chunks_of(wanted, granule_of(layout_))) {
    values.resize(range.size());
    gather_values(reader_, tensor_, role_, {target_.placement, range}, values.data(), decode);
    chunk.reset(layout_, range);
    chunk.encode(values.data(), encoding.scale);
    if (kept_scale_inv_) chunk.scale_inv = kept_scale_inv_;
    deliver(chunk);
  }
}

void ArrayTransfer::pack(float root_offset, Range wanted, const Deliver& deliver) const {
  HostChunk chunk;
  std::vector<float> m;
  std::vector<float> v;
  for (const Range range : chunks_of(wanted)) {
    m.resize(range.size());
    v.resize(range.size());
    read_floats(reader_, tensor_, kDirectionRole, {target_.placement, range}, m.data());
    read_floats(reader_, tensor_, kRootRole, {target_.placement, range}, v.data());
    chunk.reset(layout_, range);
    chunk.encode_packed(m.data(), v.data(), root_offset);
    deliver(chunk);
  }
}

void ArrayTransfer::run(const Encoding& encoding, std::int64_t end, const Deliver& deliver) const {
  const Range wanted{target_.range.begin, end};
  if (!verbatim_.empty()) return copy(wanted, deliver);
  if (is_among(layout_.kept, kPackedStorages)) return pack(encoding.root_offset, wanted, deliver);
  convert(encoding, wanted, deliver);
}

void read_floats(const CheckpointReader& reader, const TensorRecord& tensor, std::size_t role,
                 const Region& wanted, float* values) {
  gather_values(reader, tensor, role, wanted, values,
                [](const ArrayFormat& /*array*/, HostChunk& chunk) { return chunk.decode().data(); });
}

bool covers(const TensorRecord& tensor, const Region& wanted) {
  std::int64_t found = 0;
  for (const Piece& piece : tensor.pieces) found += overlap_size(region_of(*piece.cut), wanted);
  return found == wanted.range.size();
}

bool same_values(const CheckpointReader& reader, const TensorRecord& a, const TensorRecord& b,
                 std::size_t role, const Region& wanted) {
  std::vector<float> of_a;
  std::vector<float> of_b;
  return std::ranges::all_of(chunks_of(wanted.range), [&](Range range) {
    of_a.resize(range.size());
    of_b.resize(range.size());
    read_floats(reader, a, role, {wanted.placement, range}, of_a.data());
    read_floats(reader, b, role, {wanted.placement, range}, of_b.data());
    return of_a == of_b;
  });
}

}  // namespace fp8opt::detail
