#include "checkpoint/format/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "base/text.h"
#include "checkpoint/format/json_text.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using Json = nlohmann::json;

constexpr std::int64_t kLengthBytes = 8;
constexpr std::size_t kMaxDimensions = 64;
// Many small tensors would otherwise cost a system call each, and a request each on a network file system.
constexpr std::size_t kBufferBytes = std::size_t{256} << 10;
constexpr const char* kMetadataKey = "__metadata__";

struct ElementType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype{};
};

constexpr std::array<ElementType, 22> kElementTypes{{
    {"F32", 32, DType::f32},
    {"F16", 16, DType::f16},
    {"BF16", 16, DType::bf16},
    {"F8_E4M3", 8, DType::e4m3},
    {"F8_E5M2", 8, DType::e5m2},
    {"F64", 64},
    {"C64", 64},
    {"I64", 64},
    {"U64", 64},
    {"I32", 32},
    {"U32", 32},
    {"I16", 16},
    {"U16", 16},
    {"I8", 8},
    {"U8", 8},
    {"BOOL", 8},
    {"F8_E8M0", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
}};

int element_bits(const SafetensorsEntry& entry) {
  const auto type = std::ranges::find(kElementTypes, entry.dtype, &ElementType::name);
  if (type == kElementTypes.end()) fail("{} has the unknown type {}", quote(entry.name), quote(entry.dtype));
  return type->bits;
}

std::int64_t entry_bytes(const SafetensorsEntry& entry) {
  if (entry.shape.size() > kMaxDimensions) {
    fail("{} has {} dimensions; the limit is {}", quote(entry.name), entry.shape.size(), kMaxDimensions);
  }
  const std::int64_t bits = element_count(entry.shape, quote(entry.name)) * element_bits(entry);
  if (bits % 8 != 0) fail("{} does not fill a whole number of bytes", quote(entry.name));
  return bits / 8;
}

std::vector<std::int64_t> integers_at(const Json& object, const char* key, const std::string& name) {
  if (!object.contains(key) || !object[key].is_array()) fail("{} has no array '{}'", quote(name), key);
  std::vector<std::int64_t> values;
  for (const Json& element : object[key]) {
    const auto value = json_integer(element);
    if (!value || *value < 0) fail("'{}' of {} holds something other than a size", key, quote(name));
    values.push_back(*value);
  }
  return values;
}

// Its offset counts from the end of the header.
SafetensorsEntry parse_entry(const std::string& name, const Json& object) {
  if (!object.contains("dtype") || !object["dtype"].is_string()) fail("{} has no 'dtype'", quote(name));
  SafetensorsEntry entry{name, object["dtype"].get<std::string>(), integers_at(object, "shape", name)};
  entry.bytes = entry_bytes(entry);
  const std::vector<std::int64_t> ends = integers_at(object, "data_offsets", name);
  if (ends.size() != 2 || ends[1] - ends[0] != entry.bytes) {
    fail("the offsets of {} do not span the {} bytes of its shape {}", quote(name), entry.bytes,
         shape_text(entry.shape));
  }
  entry.offset = ends[0];
  return entry;
}

SafetensorsMetadata parse_metadata(const Json& object) {
  if (!object.is_object() && !object.is_null()) fail("{} is not an object", kMetadataKey);
  SafetensorsMetadata metadata;
  for (const auto& [key, value] : object.items()) {
    if (!value.is_string()) fail("{} in {} is not a string", quote(key), kMetadataKey);
    metadata[key] = value.get<std::string>();
  }
  return metadata;
}

std::string read_header(const InputFile& file) {
  if (file.size() < kLengthBytes) fail("it is truncated, with only {} bytes", file.size());
  std::uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (length > kMaxSafetensorsHeader) {
    fail("its header claims {} bytes, and the limit is {}", length, kMaxSafetensorsHeader);
  }
  if (static_cast<std::int64_t>(length) > file.size() - kLengthBytes) fail("it is truncated in its header");
  return file.read_string(kLengthBytes, length);
}

void check_cover(const std::vector<SafetensorsEntry>& entries, std::int64_t data_bytes) {
  std::vector<std::pair<std::int64_t, std::int64_t>> spans;
  spans.reserve(entries.size());
  for (const auto& entry : entries) spans.emplace_back(entry.offset, entry.bytes);
  std::ranges::sort(spans);
  std::int64_t end = 0;
  for (const auto& [offset, bytes] : spans) {
    if (offset != end) fail("its tensors overlap or leave a gap at byte {} of the data", end);
    end += bytes;
    if (end > data_bytes)
      fail("it is truncated: its data has {} bytes and needs {} or more", data_bytes, end);
  }
  if (end != data_bytes) fail("{} bytes follow its last tensor", data_bytes - end);
}

// Sizes the entries, and returns their order in the file. The format allows no gaps, so those that would
// misalign a later one go to the end, where wider types come first.
std::vector<std::size_t> lay_out(std::vector<SafetensorsEntry>& entries) {
  int widest = 1;
  for (auto& entry : entries) {
    entry.bytes = entry_bytes(entry);
    widest = std::max(widest, element_bits(entry) / 8);
  }
  std::vector<std::size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](std::size_t index) {
    return entries[index].bytes % widest == 0 ? widest : element_bits(entries[index]) / 8;
  });
  std::int64_t end = 0;
  for (const std::size_t index : order) {
    entries[index].offset = std::exchange(end, end + entries[index].bytes);
  }
  return order;
}

std::string header_text(const std::vector<SafetensorsEntry>& entries, const SafetensorsMetadata& metadata) {
  const auto quoted = [](const std::string& text) {
    return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  std::vector<std::string> members;
  for (const auto& [key, value] : metadata) members.push_back(quoted(key) + ":" + quoted(value));
  if (!metadata.empty()) members = {fmt::format(R"("{}":{{{}}})", kMetadataKey, fmt::join(members, ","))};

  std::set<std::string_view> names{kMetadataKey};
  for (const auto& entry : entries) {
    if (!names.insert(entry.name).second) fail("the tensor name {} is taken", quote(entry.name));
    if (!json_string(entry.name)) fail("the tensor name {} is not UTF-8", quote(entry.name));
    members.push_back(fmt::format(R"({}:{{"data_offsets":[{},{}],"dtype":"{}","shape":[{}]}})",
                                  quoted(entry.name), entry.offset, entry.offset + entry.bytes, entry.dtype,
                                  fmt::join(entry.shape, ",")));
  }
  std::string text = fmt::format("{{{}}}", fmt::join(members, ","));
  text.resize(round_up(static_cast<std::int64_t>(text.size()), kLengthBytes), ' ');
  if (text.size() > kMaxSafetensorsHeader) {
    fail("{} tensors need a header of {} bytes, and the limit is {}", entries.size(), text.size(),
         kMaxSafetensorsHeader);
  }
  return text;
}

}  // namespace

std::string safetensors_dtype(DType dtype) {
  const auto type = std::ranges::find(kElementTypes, std::optional(dtype), &ElementType::dtype);
  return type == kElementTypes.end() ? "U8" : std::string(type->name);
}

std::optional<DType> dtype_from_safetensors(std::string_view name) {
  const auto type = std::ranges::find(kElementTypes, name, &ElementType::name);
  return type == kElementTypes.end() ? std::nullopt : type->dtype;
}

SafetensorsReader::SafetensorsReader(std::shared_ptr<const InputFile> file, const std::string& path)
    : file_(std::move(file)) {
  try {
    const std::string text = read_header(*file_);
    const JsonDocument document = parse_json(text, "the header of " + quote(path));
    const Json& header = *document;
    if (!header.is_object()) fail("its header is not an object");
    for (const auto& [name, value] : header.items()) {
      if (name == kMetadataKey) {
        metadata_ = parse_metadata(value);
      } else {
        entries_.push_back(parse_entry(name, value));
      }
    }
    const std::int64_t data_start = kLengthBytes + static_cast<std::int64_t>(text.size());
    check_cover(entries_, file_->size() - data_start);
    for (auto& entry : entries_) entry.offset += data_start;
  } catch (const ArgumentError& error) {
    fail<CheckpointError>("{} is not a valid safetensors file: {}", quote(path), error.what());
  }
}

const SafetensorsEntry* SafetensorsReader::find(std::string_view name) const {
  const auto entry = std::ranges::lower_bound(entries_, name, std::less<>(), &SafetensorsEntry::name);
  return entry != entries_.end() && entry->name == name ? &*entry : nullptr;
}

void SafetensorsReader::read(const SafetensorsEntry& entry, std::int64_t offset, void* data,
                             std::size_t bytes) const {
  if (offset < 0 || offset + static_cast<std::int64_t>(bytes) > entry.bytes) {
    fail("cannot read {} bytes at {} of {}, which has {}", bytes, offset, quote(entry.name), entry.bytes);
  }
  file_->read(entry.offset + offset, data, bytes);
}

SafetensorsWriter::SafetensorsWriter(OutputFile& file, std::vector<SafetensorsEntry> entries,
                                     const SafetensorsMetadata& metadata)
    : file_(file), entries_(std::move(entries)), order_(lay_out(entries_)), received_(entries_.size()) {
  const std::string header = header_text(entries_, metadata);
  const std::uint64_t length = header.size();
  const std::int64_t data_start = kLengthBytes + std::ssize(header);
  file_bytes_ = data_start;
  for (auto& entry : entries_) {
    entry.offset += data_start;
    file_bytes_ += entry.bytes;
  }
  file_.reserve(file_bytes_);
  put(&length, kLengthBytes);
  put(header.data(), header.size());
  pass_full_entries();
}

void SafetensorsWriter::append(std::size_t entry, const void* data, std::size_t bytes) {
  const SafetensorsEntry& target = entries_.at(entry);
  const std::int64_t end = received_[entry] + static_cast<std::int64_t>(bytes);
  if (end > target.bytes) fail("{} holds {} bytes, not {}", quote(target.name), target.bytes, end);
  if (bytes == 0) return;
  received_[entry] = end;
  if (entry != order_[turn_]) {
    early_[entry].append(static_cast<const char*>(data), bytes);
    return;
  }
  put(data, bytes);
  pass_full_entries();
}

void SafetensorsWriter::pass_full_entries() {
  for (; turn_ < order_.size(); ++turn_) {
    const std::size_t entry = order_[turn_];
    if (const auto early = early_.extract(entry)) put(early.mapped().data(), early.mapped().size());
    if (received_[entry] != entries_[entry].bytes) return;
  }
}

void SafetensorsWriter::put(const void* data, std::size_t bytes) {
  const bool is_large = bytes >= kBufferBytes / 4;
  if (is_large || buffer_.size() + bytes > kBufferBytes) {
    file_.write(buffer_.data(), buffer_.size());
    buffer_.clear();
  }
  if (is_large) {
    file_.write(data, bytes);
  } else {
    buffer_.append(static_cast<const char*>(data), bytes);
  }
}

void SafetensorsWriter::finish() {
  if (turn_ < order_.size()) {
    const SafetensorsEntry& entry = entries_[order_[turn_]];
    fail("{} got {} of its {} bytes", quote(entry.name), received_[order_[turn_]], entry.bytes);
  }
  file_.write(buffer_.data(), buffer_.size());
  file_.finish();
}

}  // namespace fp8opt::detail
