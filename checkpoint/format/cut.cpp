#include "checkpoint/format/cut.h"

#include "base/enum_names.h"
#include "base/text.h"
#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {
namespace {

// The storages that follow the plain ones.
constexpr EnumNames<int, static_cast<int>(Storage::none) + 1 - kDTypeCount> kKeptNames{
    {"scaled_f16", "scaled_e4m3", "scaled_e5m2", "scaled_i16", "momentum_8", "variance_16", "variance_8",
     "split_bf16", "split_f16", "split_bf16_8", "split_f16_8", "direction_5", "root_11", "none"}};
static_assert(kKeptNames.names.back() == "none", "name the new Storage");

void check_storage(const std::vector<ArrayFormat>& arrays, std::size_t role) {
  const ArrayFormat& array = arrays[role];
  if (array.kept == Storage::none) return;
  const ArrayFormat proper = format_like(array.kept);
  if (array.dtype != proper.dtype || array.scaling != proper.scaling) {
    fail("an array in {} storage is {} with {} scaling, not {} with {}", name_of(array.kept),
         name_of(array.dtype), name_of(array.scaling), name_of(proper.dtype), name_of(proper.scaling));
  }
  if (array.has_scale_inv)
    fail("an array in {} storage has a scale for the whole piece", name_of(array.kept));
  if (!is_among(array.kept, role == 0 ? kMasterStorages : kSlotStorages | kPackedStorages)) {
    fail("a {} cannot have {} storage", role == 0 ? "master" : "slot", name_of(array.kept));
  }
  const bool is_paired = arrays.size() > kRootRole && role <= kRootRole &&
                         arrays[kDirectionRole].kept == Storage::direction_5 &&
                         arrays[kRootRole].kept == Storage::root_11;
  if (array.is_packed() && !is_paired) {
    fail("slot {} has {} storage, but packed moments are two slots, direction_5 and then root_11", role - 1,
         name_of(array.kept));
  }
}

void complete(Cut& cut) {
  cut.placement = make_placement(cut.shape, cut.place, "a piece");
  const std::int64_t size = element_count(cut.shape, "a piece");
  if (cut.range.begin < 0 || cut.range.empty() || cut.range.end > size) {
    fail("a piece holds elements {} to {} of {}", cut.range.begin, cut.range.end, size);
  }
  if (cut.arrays.empty() || cut.arrays.size() > kMaxArrays) fail("a piece has {} arrays", cut.arrays.size());
  std::int64_t offset = 0;
  for (std::size_t role = 0; role < cut.arrays.size(); ++role) {
    ArrayFormat& array = cut.arrays[role];
    check_storage(cut.arrays, role);
    check_format(array.dtype, array.scaling, cut.shape, "a piece");
    if (array.has_scale_inv && role != 0) fail("a slot has a scale for the whole piece");
    const TensorRef layout = cut.layout(array);
    const auto splits_block = [&](std::int64_t at) { return at != size && at % granule_of(layout) != 0; };
    if (has_blocks(array.scaling) && (splits_block(cut.range.begin) || splits_block(cut.range.end))) {
      fail("a piece is cut inside a block");
    }
    array.offset = offset;
    const StoredBytes bytes = stored_bytes(layout.storage(), cut.range.size());
    array.code_bytes = bytes.codes;
    array.remainder_bytes = bytes.remainders;
    array.scale_bytes = scale_span(layout, cut.range).size();
    offset += array.bytes();
  }
}

}  // namespace

std::string_view name_of(Storage kept) { return kKeptNames.name(static_cast<int>(kept) - kDTypeCount); }

std::optional<Storage> storage_named(std::string_view name) {
  const std::optional<int> index = kKeptNames.find(name);
  return index ? std::optional(static_cast<Storage>(kDTypeCount + *index)) : std::nullopt;
}

ArrayFormat format_like(Storage storage) {
  TensorRef layout;
  layout.keep_as(storage);
  return {layout.dtype, layout.scaling, false, is_among(storage, kPlainStorages) ? Storage::none : storage};
}

ArrayFormat format_like(const TensorRef& layout) {
  if (layout.kept != Storage::none) return format_like(layout.kept);
  return {layout.dtype, layout.scaling, layout.scale_inv != nullptr};
}

TensorRef Cut::layout(const ArrayFormat& array) const {
  const std::int64_t cols = shape.empty() ? 1 : shape.back();
  const std::int64_t rows = cols == 0 ? 0 : element_count(shape, "a piece") / cols;
  return {.rows = rows, .cols = cols, .dtype = array.dtype, .scaling = array.scaling, .kept = array.kept};
}

std::vector<std::int64_t> Cut::key() const {
  std::vector<std::int64_t> words{range.begin, range.end, place.flat_offset};
  for (const std::vector<std::int64_t>* list : {&shape, &place.whole_shape, &place.offsets}) {
    words.push_back(std::ssize(*list));
    words.insert(words.end(), list->begin(), list->end());
  }
  for (const ArrayFormat& array : arrays) {
    words.insert(words.end(), {static_cast<int>(array.dtype), static_cast<int>(array.scaling),
                               array.has_scale_inv ? 1 : 0, static_cast<int>(array.kept)});
  }
  return words;
}

const std::shared_ptr<const Cut>& CutPool::share(Cut cut) {
  std::shared_ptr<const Cut>& shared = cuts_[cut.key()];
  if (shared == nullptr) {
    complete(cut);
    shared = std::make_shared<const Cut>(std::move(cut));
  }
  return shared;
}

}  // namespace fp8opt::detail
