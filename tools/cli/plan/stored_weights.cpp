#include "tools/cli/plan/stored_weights.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "fp8opt/recipe.h"

namespace fp8opt::cli {
namespace {

using detail::SafetensorsEntry;

// "a.b.weight" has the module "a.b." and the leaf "weight".
std::string_view module_of(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }
std::string_view leaf_of(std::string_view name) { return name.substr(module_of(name).size()); }

bool holds_floats(const SafetensorsEntry& entry) {
  return entry.dtype.starts_with('F') || entry.dtype == "BF16";
}
bool is_one_byte(const SafetensorsEntry& entry) {
  return entry.dtype == "U8" || entry.dtype == "I8" || entry.dtype.starts_with("F8");
}
bool is_wide_float(const SafetensorsEntry& entry) {
  return detail::contains({"F64", "F32", "F16", "BF16"}, entry.dtype);
}

bool describes_codes(const SafetensorsEntry& entry) {
  const std::string_view leaf = leaf_of(entry.name);
  return leaf.find("scale") != std::string_view::npos || leaf.ends_with("zero_point") ||
         detail::contains({"SCB", "absmax", "weight_format", "weight_shape"}, leaf);
}

// Floats that models store beside their weights.
bool is_float_buffer(const SafetensorsEntry& entry) {
  const std::string_view leaf = leaf_of(entry.name);
  const std::vector<std::int64_t>& shape = entry.shape;
  const bool has_mask_shape = shape.size() == 4 && shape[0] == 1 && shape[1] == 1 && shape[2] == shape[3];
  if (has_mask_shape && (leaf == "bias" || leaf.ends_with("mask"))) return true;
  return leaf.ends_with("inv_freq") || leaf.ends_with("_cached") ||
         detail::contains({"masked_bias", "running_mean", "running_var", "position_ids",
                           "e_score_correction_bias", "expert_bias"},
                          leaf);
}

// A row of 4-bit codes, two to a byte, has a byte of scale for each 16 or 32 of them.
bool scales_nibbles(const SafetensorsEntry& scales, const SafetensorsEntry& codes) {
  if (!is_one_byte(scales) || scales.shape.size() != codes.shape.size()) return false;
  return std::equal(codes.shape.begin(), codes.shape.end() - 1, scales.shape.begin()) &&
         (codes.shape.back() == 8 * scales.shape.back() || codes.shape.back() == 16 * scales.shape.back());
}

class WeightFinder {
 public:
  WeightFinder(const ModelFiles& files, const ModelKeys& keys) : entries_(files.entries), keys_(keys) {
    for (const auto& [name, stored] : entries_) {
      const SafetensorsEntry& entry = stored.entry;
      if (describes_codes(entry)) scales_[module_of(name)].push_back(&entry);
      if (may_be_codes(entry)) coded_modules_.insert(module_of(name));
    }
    for (const auto& [name, stored] : entries_) add(stored.entry);
  }

  std::vector<WeightDescription> weights;
  std::map<std::string, std::vector<std::string>> left_out;  // by what they are

 private:
  static bool may_be_codes(const SafetensorsEntry& entry) {
    return entry.shape.size() >= 2 && entry.dtype != "BOOL" && entry.dtype != "I64" &&
           !is_wide_float(entry) && !describes_codes(entry);
  }

  const std::vector<const SafetensorsEntry*>& scales_in(std::string_view module) { return scales_[module]; }

  // Elsewhere a "scale" is a weight like any other, such as a norm's gain.
  bool is_scale(const SafetensorsEntry& entry) const {
    const bool is_of_cache =
        detail::contains({"q_scale", "k_scale", "v_scale", "kv_scale"}, leaf_of(entry.name)) &&
        keys_.find("quantization_config") != nullptr;
    return is_of_cache || (describes_codes(entry) && coded_modules_.contains(module_of(entry.name)));
  }

  bool has_like(const SafetensorsEntry& entry, const detail::Words& modules) const {
    return std::ranges::any_of(entries_, [&](const auto& other) {
      return other.second.entry.shape == entry.shape &&
             std::ranges::any_of(
                 modules, [&](std::string_view module) { return detail::is_in_module(other.first, module); });
    });
  }

  bool is_tied_copy(const SafetensorsEntry& entry) const {
    if (entry.name.ends_with("coder.embed_tokens.weight")) return has_like(entry, {"shared.weight"});
    if (!entry.name.ends_with("lm_head.weight") || !keys_.is_true("tie_word_embeddings")) return false;
    const std::vector<std::string> embeddings = LayerPolicy::default_embeddings();
    return has_like(entry, {embeddings.begin(), embeddings.end()});
  }

  // transformers does not load them.
  bool predicts_further_tokens(const std::string& name) const {
    if (detail::is_in_module(name, "mtp")) return true;
    return keys_.count({"num_nextn_predict_layers"}) != 0 && keys_.layers() != 0 &&
           LayerPolicy::layer_index(name) >= keys_.layers() && name.find("vis") == std::string::npos;
  }

  // None for integers that are no codes.
  std::optional<WeightDescription> unpacked(const SafetensorsEntry& codes) {
    if (!may_be_codes(codes)) return std::nullopt;
    const std::vector<const SafetensorsEntry*>& scales = scales_in(module_of(codes.name));
    const bool is_named_weight = leaf_of(codes.name).find("weight") != std::string_view::npos;
    if (scales.empty() && !is_named_weight) return std::nullopt;

    WeightDescription weight{codes.name, codes.shape};
    std::vector<std::int64_t>& shape = weight.shape;
    if (codes.dtype == "U8" && codes.name.ends_with("blocks") && shape.size() >= 3 && shape.back() == 16) {
      // MXFP4, with a dimension for the blocks of a row.
      weight.name = weight.name.substr(0, weight.name.find_last_of("._"));
      shape.pop_back();
      shape.back() *= 32;
      return weight;
    }
    const auto fits_nibbles = [&](const SafetensorsEntry* each) { return scales_nibbles(*each, codes); };
    if (is_one_byte(codes) && std::ranges::any_of(scales, fits_nibbles)) {
      if (weight.name.ends_with("_packed")) weight.name.resize(weight.name.rfind('_'));
      shape.back() *= 2;
      return weight;
    }
    if (codes.dtype == "I8") return weight;
    detail::fail<CheckpointError>(
        "{} is {} {}, which seems to be packed codes, and the headers do not tell how many; plan with the "
        "model that was quantized",
        detail::quote(codes.name), codes.dtype, detail::shape_text(codes.shape));
  }

  void add(const SafetensorsEntry& entry) {
    const auto leave_out = [&](const char* kind) { left_out[kind].push_back(entry.name); };
    if (entry.bytes == 0) return;
    if (predicts_further_tokens(entry.name)) return leave_out("multi-token prediction");
    if (is_scale(entry)) return leave_out("scales of quantized weights");
    if (is_tied_copy(entry)) return leave_out("copies of tied weights");
    if (is_float_buffer(entry)) return leave_out("buffers");
    const std::optional<WeightDescription> weight =
        holds_floats(entry) ? WeightDescription{entry.name, entry.shape} : unpacked(entry);
    if (!weight) return leave_out("buffers");
    weights.push_back(*weight);
  }

  const std::map<std::string, FileEntry>& entries_;
  const ModelKeys& keys_;
  std::map<std::string_view, std::vector<const SafetensorsEntry*>> scales_;  // by module
  std::set<std::string_view> coded_modules_;
};

}  // namespace

std::vector<WeightDescription> trained_weights(const ModelFiles& files, const ModelKeys& keys,
                                               std::vector<std::string>& notices) {
  WeightFinder finder(files, keys);
  for (const auto& [kind, names] : finder.left_out) {
    notices.push_back(fmt::format("left out as {}: {}{}", kind, detail::quote(names.front()),
                                  names.size() == 1 ? "" : fmt::format(" and {} more", names.size() - 1)));
  }
  return std::move(finder.weights);
}

}  // namespace fp8opt::cli
