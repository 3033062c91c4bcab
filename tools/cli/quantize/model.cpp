#include "tools/cli/quantize/model.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "checkpoint/io/run_directory.h"
#include "checkpoint/reshard/transfer.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {
namespace {

using detail::fail;
using detail::quote;
using detail::Range;

using Entries = std::map<std::string, RawEntry>;

constexpr std::string_view kScaleSuffixes[] = {"_scale_inv", "_scale"};

struct StoredWeight {
  Shape shape;
  TensorFormat format;
  RawEntry codes;
  std::optional<RawEntry> block_scales{};
  std::optional<RawEntry> scale_inv{};
};

// Decodes the whole rows of blocks that hold the start of the range, and returns where they end.
std::int64_t decode_from(const StoredWeight& weight, Range range, detail::Device& cpu, float* values) {
  const Scaling scaling = weight.format.scaling;
  Band band{range, range.size(), 1};
  std::int64_t scale_offset = 0;
  if (weight.block_scales) {
    const std::int64_t cols = weight.shape.back();
    const std::int64_t matrix_rows = weight.shape[weight.shape.size() - 2];
    const std::int64_t matrix = range.begin / cols / matrix_rows;
    const std::int64_t start = matrix * matrix_rows;
    const int height = detail::block_of(scaling).rows;
    const std::int64_t first = (range.begin / cols - start) / height * height;
    const std::int64_t end = std::min(detail::ceil_div(range.end, cols) - start, matrix_rows);
    band = {{(start + first) * cols, (start + end) * cols}, end - first, cols};
    scale_offset = matrix * detail::block_scale_bytes(scaling, matrix_rows, cols) +
                   detail::block_scale_bytes(scaling, first, cols);
  }
  BandCodes stored(band, weight.format);
  weight.codes.read(detail::code_bytes(weight.format.dtype, band.elements.begin), stored.codes.data(),
                    stored.codes.size());
  if (weight.block_scales)
    weight.block_scales->read(scale_offset, stored.block_scales.data(), stored.block_scales.size());
  float scale_inv = 1;
  if (weight.scale_inv) weight.scale_inv->read(0, &scale_inv, sizeof scale_inv);
  stored.tensor.scale_inv = &scale_inv;

  const std::int64_t end = std::min(range.end, band.elements.end);
  const Range wanted{range.begin - band.elements.begin, end - band.elements.begin};
  cpu.cast(stored.tensor, detail::float_ref(values, stored.tensor, wanted), wanted, {});
  return end;
}

const RawEntry* find(const Entries& entries, const std::string& name) {
  const auto found = entries.find(name);
  return found == entries.end() ? nullptr : &found->second;
}

const RawEntry* find_scalar(const Entries& entries, const std::string& name) {
  const RawEntry* found = find(entries, name);
  return found != nullptr && found->entry.dtype == "F32" && found->entry.bytes == sizeof(float) ? found
                                                                                                : nullptr;
}

std::optional<StoredWeight> with_blocks(const Entries& entries, const RawEntry& codes, TensorFormat format) {
  StoredWeight weight{codes.entry.shape, format, codes};
  if (weight.shape.size() < 2 || codes.entry.bytes == 0) return std::nullopt;
  if (format.dtype == DType::e2m1) weight.shape.back() *= 2;
  const WeightEntries expected = entries_for(codes.entry.name, weight.shape, format);
  if (!expected.block_scales) return std::nullopt;
  const RawEntry* scales = find(entries, expected.block_scales->name);
  if (scales == nullptr || scales->entry.shape != expected.block_scales->shape) return std::nullopt;
  // Writers that predate the name F8_E8M0 call those bytes U8.
  const bool is_plain_bytes = format.scaling == Scaling::mxfp8 && scales->entry.dtype == "U8";
  if (scales->entry.dtype != expected.block_scales->dtype && !is_plain_bytes) return std::nullopt;
  weight.block_scales = *scales;
  if (!expected.scale_inv) return weight;
  const RawEntry* scale_inv = find_scalar(entries, expected.scale_inv->name);
  if (scale_inv == nullptr) return std::nullopt;
  weight.scale_inv = *scale_inv;
  return weight;
}

StoredWeight with_fp8_scales(const Entries& entries, const RawEntry& codes, DType dtype) {
  for (const Scaling scaling : {Scaling::block_128x128, Scaling::mxfp8}) {
    if (auto weight = with_blocks(entries, codes, {dtype, scaling})) return *weight;
  }
  StoredWeight weight{codes.entry.shape, {dtype, Scaling::tensor}, codes};
  for (const std::string_view suffix : kScaleSuffixes) {
    const RawEntry* scales = find(entries, codes.entry.name + std::string(suffix));
    if (scales == nullptr) continue;
    if (find_scalar(entries, scales->entry.name) == nullptr) {
      fail<CheckpointError>("{} is {} {}, which is no known layout of the scales of a weight of shape {}",
                            quote(scales->entry.name), scales->entry.dtype,
                            detail::shape_text(scales->entry.shape), detail::shape_text(weight.shape));
    }
    weight.scale_inv = *scales;
    return weight;
  }
  const std::string module = codes.entry.name.substr(0, codes.entry.name.rfind('.') + 1);
  if (module.empty()) return weight;
  for (auto other = entries.lower_bound(module); other != entries.end() && other->first.starts_with(module);
       ++other) {
    const std::string_view last = std::string_view(other->first).substr(module.size());
    if (last.find('.') != std::string_view::npos || last.find("scale") == std::string_view::npos) continue;
    fail<CheckpointError>("{} may hold the scales of {}, in no known layout", quote(other->first),
                          quote(codes.entry.name));
  }
  return weight;
}

// None for an entry that does not hold floats.
std::optional<StoredWeight> recognize(const Entries& entries, const RawEntry& codes) {
  if (codes.entry.dtype == "U8") return with_blocks(entries, codes, {DType::e2m1, Scaling::nvfp4_1x16});
  const std::optional<DType> dtype = detail::dtype_from_safetensors(codes.entry.dtype);
  if (!dtype || dtype == DType::e2m1) return std::nullopt;
  if (detail::format_of(*dtype).bits == 8) return with_fp8_scales(entries, codes, *dtype);
  return StoredWeight{codes.entry.shape, {*dtype}, codes};
}

ModelTensor tensor_of(const StoredWeight& weight, const std::shared_ptr<detail::Device>& cpu,
                      std::set<std::string>& scale_names) {
  ModelTensor tensor{weight.codes.entry.name, weight.shape, weight.format.dtype, weight.codes,
                     weight.codes.entry.bytes};
  for (const std::optional<RawEntry>& scales : {weight.block_scales, weight.scale_inv}) {
    if (!scales) continue;
    scale_names.insert(scales->entry.name);
    tensor.bytes += scales->entry.bytes;
    tensor.raw.reset();
  }
  tensor.read_floats = [weight, cpu](Range range, float* values) {
    for (std::int64_t next = range.begin; next < range.end;) {
      next = decode_from(weight, {next, range.end}, *cpu, values + (next - range.begin));
    }
  };
  return tensor;
}

Model read_shards(detail::FileSystem& files, const std::vector<std::string>& paths,
                  const std::shared_ptr<detail::Device>& cpu) {
  Model model;
  Entries entries;
  for (const std::string& path : paths) {
    const auto file = std::make_shared<const detail::SafetensorsReader>(files, path);
    model.metadata.insert(file->metadata().begin(), file->metadata().end());
    for (const detail::SafetensorsEntry& entry : file->entries()) {
      if (entries.try_emplace(entry.name, RawEntry{file, entry}).second) continue;
      fail<CheckpointError>("{} repeats the tensor {} of another file", quote(path), quote(entry.name));
    }
  }
  // A weight sorts before its scales, whose names extend its own.
  std::set<std::string> scale_names;
  for (const auto& [name, raw] : entries) {
    if (scale_names.contains(name)) continue;
    const std::optional<StoredWeight> weight = recognize(entries, raw);
    model.tensors.push_back(weight ? tensor_of(*weight, cpu, scale_names)
                                   : ModelTensor{name, raw.entry.shape, std::nullopt, raw, raw.entry.bytes});
  }
  return model;
}

Model read_checkpoint(const std::string& path) {
  const std::shared_ptr<const CheckpointReader> reader = open_checkpoint(path);
  const std::vector<const TensorRecord*> records = select_tensors(reader->manifest());
  verify_tensors(*reader, records, show_progress);
  Model model{.metadata = {{"format", "pt"}}};
  for (const TensorRecord* record : records) {
    const auto read_master = [reader, record](Range range, float* values) {
      read_floats(*reader, *record, 0, {{}, range}, values);
    };
    model.tensors.push_back({detail::label_of(record->key()), record->shape, record->weight_dtype,
                             std::nullopt, record->bytes(), read_master});
  }
  return model;
}

// The files that a Hugging Face index lists. A folder may hold others, or lack some after a broken download.
std::set<std::string> listed_shards(const std::string& index_path, const std::vector<std::string>& present) {
  const nlohmann::json index = nlohmann::json::parse(std::ifstream(index_path), nullptr, false);
  if (!index.contains("weight_map")) fail<CheckpointError>("{} is no index of shards", quote(index_path));
  std::set<std::string> listed;
  for (const nlohmann::json& name : index["weight_map"]) {
    if (!name.is_string()) fail<CheckpointError>("{} is no index of shards", quote(index_path));
    listed.insert(name.get<std::string>());
  }
  for (const std::string& name : listed) {
    if (std::ranges::count(present, name) != 0) continue;
    fail<CheckpointError>("{} lists {}, which is not beside it", quote(index_path), quote(name));
  }
  return listed;
}

std::vector<std::string> shards_at(detail::FileSystem& files, const std::string& path) {
  if (!files.is_directory(path)) return {path};
  if (!detail::checkpoints_at(files, path).empty()) return {};
  const std::vector<std::string> names = files.list(path);
  std::set<std::string> present;
  std::set<std::string> listed;
  for (const std::string& name : names) {
    if (name.ends_with(".safetensors")) present.insert(name);
    if (name.ends_with(".safetensors.index.json"))
      listed.merge(listed_shards(detail::join_path(path, name), names));
  }
  std::vector<std::string> paths;
  for (const std::string& name : listed.empty() ? present : listed)
    paths.push_back(detail::join_path(path, name));
  return paths;
}

}  // namespace

Model open_model(const std::string& path, const std::shared_ptr<detail::Device>& cpu) {
  const auto files = detail::make_posix_file_system();
  const std::vector<std::string> shards = shards_at(*files, path);
  return shards.empty() ? read_checkpoint(path) : read_shards(*files, shards, cpu);
}

}  // namespace fp8opt::cli
