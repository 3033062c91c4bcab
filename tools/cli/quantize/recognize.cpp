#include "tools/cli/quantize/recognize.h"

#include <algorithm>
#include <set>

#include "base/spelling.h"
#include "base/text.h"
#include "tools/cli/quantize/scale_grid.h"

namespace fp8opt::cli {
namespace {

using detail::fail;
using detail::quote;
using detail::SafetensorsEntry;

struct ForeignFormat {
  std::string_view ending;  // of a tensor's name
  std::string_view format;
};

constexpr ForeignFormat kForeignFormats[] = {
    {".qweight", "GPTQ or AWQ"},
    {".qzeros", "GPTQ or AWQ"},
    {".weight.absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
    {".W_q", "HQQ"},
    {".weight._data", "Quanto"},
    {"_proj_blocks", "MXFP4"},
    {".weight_shape", "the integer weights of compressed-tensors"},
    {".weight_zero_point", "weights with zero points"},
    {".pre_quant_scale", "weights that were smoothed with their inputs"},
};

void refuse_foreign_format(const std::string& name) {
  for (const auto& [ending, format] : kForeignFormats) {
    if (!name.ends_with(ending)) continue;
    fail<CheckpointError>("{} belongs to {}; only FP8 and NVFP4 weights with scales can be decoded",
                          quote(name), format);
  }
}

// With its last dot.
std::string module_prefix(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool is_single(const SafetensorsEntry& entry) { return detail::element_count(entry.shape, "a scale") == 1; }

bool is_activation_scale(const SafetensorsEntry& entry) {
  const std::string_view last = last_part(entry.name);
  if (last.ends_with("_input_scale") || last.ends_with("_activation_scale")) return true;  // of a stack
  static const detail::Words names = detail::split(
      "input_scale input_scale_ub input_global_scale act_scale activation_scale scale_input qscale_act "
      "output_scale q_scale k_scale v_scale kv_scale prob_scale",
      " ");
  return detail::contains(names, last) && is_single(entry);
}

// ComfyUI's signs that a model or a module is quantized.
bool is_marker(const std::string& name) {
  return last_part(name) == "scaled_fp8" || last_part(name) == "comfy_quant";
}

bool is_named_as_weight_scale(const std::string& name) {
  const std::string_view last = last_part(name);
  return last.starts_with("weight_scale") || last.ends_with("_scale_inv") || last == "scale_weight" ||
         last == "qscale_weight" || last == "weight_global_scale";
}

bool holds_fp8(const SafetensorsEntry& entry) { return entry.dtype == "F8_E4M3" || entry.dtype == "F8_E5M2"; }

class ScaleFinder {
 public:
  ScaleFinder(const Entries& entries, const ScaleHints& hints) : entries_(entries), hints_(hints) {}

  bool has_taken(const std::string& name) const { return taken_.contains(name); }
  bool has_taken_any() const { return !taken_.empty(); }

  // Nothing for bytes that have no scales.
  std::optional<StoredWeight> fp4_weight(const std::string& name, const FileEntry& codes) {
    const FileEntry* scales = find(name + "_scale");
    if (scales == nullptr || scales->entry.dtype != "F8_E4M3" || codes.entry.shape.size() < 2)
      return std::nullopt;
    if (find(module_prefix(name) + "comfy_quant") ||
        codes.file->metadata().contains("_quantization_metadata"))
      fail<CheckpointError>("{} is in ComfyUI's FP4 layout, which cannot be decoded", quote(name));
    StoredWeight weight{codes, DType::e2m1, codes.entry.shape};
    weight.shape.back() *= 2;
    take_block_scales(weight, *scales, ScaleBlock{1, 16});
    const FileEntry* divisor = find(name + "_global_scale");
    const FileEntry* scale = divisor != nullptr ? divisor : find(name + "_scale_2");
    if (scale == nullptr)
      fail<CheckpointError>("{} lacks its scale {}", quote(name), quote(name + "_scale_2"));
    if (!is_single(scale->entry)) refuse_layout(weight, *scale);
    weight.tensor_scale = take(*scale);
    weight.tensor_scale_divides = divisor != nullptr;
    return weight;
  }

  StoredWeight fp8_weight(const FileEntry& codes, DType dtype) {
    StoredWeight weight{codes, dtype, codes.entry.shape};
    const FileEntry* scales = fp8_scales(codes.entry.name);
    if (scales == nullptr) {
      require_unscaled(codes.entry.name);
    } else if (is_single(scales->entry)) {
      weight.tensor_scale = take(*scales);
    } else {
      take_block_scales(weight, *scales, hints_.declared_block);
    }
    return weight;
  }

 private:
  const FileEntry* find(const std::string& name) const {
    const auto found = entries_.find(name);
    return found == entries_.end() ? nullptr : &found->second;
  }

  const FileEntry* fp8_scales(const std::string& name) const {
    std::vector<std::string> names{name + "_scale_inv", name + "_scale"};
    if (last_part(name) == "weight") {
      for (const char* last : {"scale_weight", "qscale_weight", "scale"})
        names.push_back(module_prefix(name) + last);
    }
    const auto found = std::ranges::find_if(names, [&](const std::string& scales) { return find(scales); });
    return found == names.end() ? nullptr : find(*found);
  }

  void require_unscaled(const std::string& name) const {
    const std::string module = module_prefix(name);
    for (auto other = entries_.lower_bound(module);
         !module.empty() && other != entries_.end() && other->first.starts_with(module); ++other) {
      const std::string_view last = std::string_view(other->first).substr(module.size());
      if (last.find('.') != std::string_view::npos || last.find("scale") == std::string_view::npos) continue;
      if (other->first == name || has_taken(other->first) || is_activation_scale(other->second.entry))
        continue;
      if (is_named_as_weight_scale(other->first) && last_part(name) != "weight") continue;
      fail<CheckpointError>("{} may hold the scales of {}, in no known layout", quote(other->first),
                            quote(name));
    }
    if (hints_.allow_unscaled) return;
    fail<CheckpointError>(
        "{} holds FP8 codes, and its scale, such as {}, is missing; give the folder of all the shards, or "
        "--unscaled if the model was cast without scales",
        quote(name), quote(name + "_scale_inv"));
  }

  FileEntry take(const FileEntry& scales) {
    if (!holds_scales(scales.entry))
      fail<CheckpointError>("the scale {} is {}, but must have a floating-point type",
                            quote(scales.entry.name), scales.entry.dtype);
    taken_.insert(scales.entry.name);
    return scales;
  }

  void take_block_scales(StoredWeight& weight, const FileEntry& scales,
                         const std::optional<ScaleBlock>& declared) {
    const std::optional<ScaleBlock> block = block_of_scales(weight.shape, scales.entry, declared);
    if (!block) refuse_layout(weight, scales, declared);
    weight.block = *block;
    weight.block_scales = take(scales);
  }

  [[noreturn]] static void refuse_layout(const StoredWeight& weight, const FileEntry& scales,
                                         const std::optional<ScaleBlock>& block = std::nullopt) {
    fail<CheckpointError>("{} is {} {}, which is no known layout of the scales of a weight of shape {}{}",
                          quote(scales.entry.name), scales.entry.dtype,
                          detail::shape_text(scales.entry.shape), detail::shape_text(weight.shape),
                          block ? fmt::format(" in blocks of {}x{}", block->rows, block->cols) : "");
  }

  const Entries& entries_;
  const ScaleHints& hints_;
  std::set<std::string> taken_;
};

// For an entry that is neither a decoded weight nor one of its scales.
void refuse_stray_codes(const SafetensorsEntry& entry, const Entries& entries) {
  const bool is_narrow_float =
      entry.dtype.starts_with("F8") || entry.dtype.starts_with("F6") || entry.dtype == "F4";
  const bool is_integer = entry.dtype.starts_with('I') || entry.dtype.starts_with('U');
  const bool is_weight = entry.shape.size() >= 2 && last_part(entry.name).starts_with("weight");
  const bool has_scales =
      entries.contains(entry.name + "_scale") || entries.contains(entry.name + "_scale_inv");
  if (is_named_as_weight_scale(entry.name)) {
    fail<CheckpointError>("{} is a scale, but the FP8 or FP4 codes that it belongs to are missing",
                          quote(entry.name));
  }
  if (is_narrow_float || (is_integer && (is_weight || has_scales))) {
    fail<CheckpointError>(
        "{} holds {} codes; only FP8 (E4M3, E5M2) and NVFP4 weights with scales can be decoded",
        quote(entry.name), entry.dtype);
  }
}

}  // namespace

Recognized recognize(const Entries& entries, const ScaleHints& hints) {
  for (const auto& [name, raw] : entries) refuse_foreign_format(name);

  Recognized result;
  ScaleFinder finder(entries, hints);
  std::set<std::string> decoded;
  const auto add = [&](const std::string& name, const StoredWeight& weight) {
    decoded.insert(weight.codes.entry.name);
    if (result.weights.try_emplace(name, weight).second) return;
    fail<CheckpointError>("the model has {} both packed and not packed, so it is unclear which to read",
                          quote(name));
  };
  // Codes come first, since only they tell which other entries are scales.
  for (const auto& [name, raw] : entries) {
    if (finder.has_taken(name) || is_named_as_weight_scale(name) || is_marker(name)) continue;
    if (raw.entry.dtype == "U8") {
      const std::string plain = name.ends_with("weight_packed") ? name.substr(0, name.rfind('_')) : name;
      if (const std::optional<StoredWeight> weight = finder.fp4_weight(plain, raw)) add(plain, *weight);
    } else if (holds_fp8(raw.entry)) {
      add(name, finder.fp8_weight(raw, raw.entry.dtype == "F8_E4M3" ? DType::e4m3 : DType::e5m2));
    }
  }
  for (const auto& [name, raw] : entries) {
    if (decoded.contains(name) || finder.has_taken(name) || is_marker(name)) continue;
    if (finder.has_taken_any() && is_activation_scale(raw.entry)) {
      ++result.activation_scales;
      continue;
    }
    refuse_stray_codes(raw.entry, entries);
    if (const std::optional<DType> dtype = detail::dtype_from_safetensors(raw.entry.dtype)) {
      add(name, {raw, *dtype, raw.entry.shape});
    } else {
      result.others.push_back(raw);
    }
  }
  return result;
}

}  // namespace fp8opt::cli
