#include "checkpoint/format/cut.h"

#include "base/text.h"
#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {
namespace {

void complete(Cut& cut) {
  cut.placement = make_placement(cut.shape, cut.place, "a piece");
  const std::int64_t size = element_count(cut.shape, "a piece");
  if (cut.range.begin < 0 || cut.range.empty() || cut.range.end > size) {
    fail("a piece holds elements {} to {} of {}", cut.range.begin, cut.range.end, size);
  }
  if (cut.arrays.empty() || cut.arrays.size() > kMaxArrays) fail("a piece has {} arrays", cut.arrays.size());
  std::int64_t offset = 0;
  for (ArrayFormat& array : cut.arrays) {
    check_format(array.dtype, array.scaling, cut.shape, "a piece");
    if (array.has_scale_inv && offset != 0) fail("a slot has a scale for the whole piece");
    const TensorRef layout = cut.layout(array);
    const auto splits_block = [&](std::int64_t at) { return at != size && at % granule_of(layout) != 0; };
    if (has_blocks(array.scaling) && (splits_block(cut.range.begin) || splits_block(cut.range.end))) {
      fail("a piece is cut inside a block");
    }
    array.offset = offset;
    array.code_bytes = code_bytes(array.dtype, cut.range.size());
    array.scale_bytes = scale_span(layout, cut.range).size();
    offset += array.bytes();
  }
}

}  // namespace

ArrayFormat format_like(Storage storage) {
  TensorRef layout;
  layout.keep_as(saved_as(storage));
  return {layout.dtype, layout.scaling};
}

ArrayFormat format_like(const TensorRef& layout) {
  if (layout.kept != Storage::none) return format_like(layout.kept);
  return {layout.dtype, layout.scaling, layout.scale_inv != nullptr};
}

TensorRef Cut::layout(const ArrayFormat& array) const {
  const std::int64_t cols = shape.empty() ? 1 : shape.back();
  const std::int64_t rows = cols == 0 ? 0 : element_count(shape, "a piece") / cols;
  return {.rows = rows, .cols = cols, .dtype = array.dtype, .scaling = array.scaling};
}

std::vector<std::int64_t> Cut::key() const {
  std::vector<std::int64_t> words{range.begin, range.end, place.flat_offset};
  for (const std::vector<std::int64_t>* list : {&shape, &place.whole_shape, &place.offsets}) {
    words.push_back(std::ssize(*list));
    words.insert(words.end(), list->begin(), list->end());
  }
  for (const ArrayFormat& array : arrays) {
    words.insert(words.end(), {static_cast<int>(array.dtype), static_cast<int>(array.scaling),
                               array.has_scale_inv ? 1 : 0});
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
