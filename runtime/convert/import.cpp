#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/float_mode.h"
#include "base/spelling.h"
#include "base/text.h"
#include "checkpoint/io/data_writer.h"
#include "optimizer/algorithms.h"
#include "runtime/convert/convert.h"

namespace fp8opt::detail {
namespace {

std::optional<std::int64_t> count_at(const SafetensorsReader& file, const std::string& key) {
  if (!file.metadata().contains(key)) return std::nullopt;
  const std::optional<std::int64_t> count = parse_count(file.metadata().at(key));
  if (!count)
    fail<CheckpointError>("{} in the metadata is {}, not a count", quote(key),
                          quote(file.metadata().at(key)));
  return count;
}

// The reverse of label_of.
TensorKey key_of(const std::string& label) {
  constexpr std::string_view kMarker = "[expert ";
  const std::size_t at = label.rfind(kMarker);
  if (at == std::string::npos || !label.ends_with(']')) return {label, -1};
  const std::size_t digits = at + kMarker.size();
  const std::optional<std::int64_t> expert =
      parse_count(std::string_view(label).substr(digits, label.size() - 1 - digits));
  return expert ? TensorKey{label.substr(0, at), *expert} : TensorKey{label, -1};
}

std::string metadata_or(const SafetensorsReader& file, const std::string& key, const std::string& otherwise) {
  const auto found = file.metadata().find(key);
  return found == file.metadata().end() ? otherwise : found->second;
}

// The entries of one parameter.
struct Source {
  int group;
  std::vector<const SafetensorsEntry*> arrays;  // its weight, then all of its moments or none
  const SafetensorsEntry* average = nullptr;
};

// Null unless the entry is one of that weight's slots.
const SafetensorsEntry* weight_of(const SafetensorsReader& file, const SafetensorsEntry& entry) {
  const std::size_t slash = entry.name.rfind('/');
  return slash == std::string::npos ? nullptr : file.find(entry.name.substr(0, slash));
}

// The one that an export names, or else the one that a parameter of this name and shape would join.
int group_of(const SafetensorsReader& file, const Config& config, const SafetensorsEntry& weight) {
  const int named = find_group(config, metadata_or(file, weight.name + "/group", "")).value_or(0);
  return choose_group(config, named, {key_of(weight.name).first}, weight.shape);
}

const SafetensorsEntry* find_slot(const SafetensorsReader& file, const SafetensorsEntry& weight,
                                  const std::string& slot) {
  const SafetensorsEntry* entry = file.find(weight.name + "/" + slot);
  if (entry != nullptr && entry->shape != weight.shape)
    fail<CheckpointError>("{} has another shape than its weight", quote(entry->name));
  return entry;
}

Source source_of(const SafetensorsReader& file, const SafetensorsEntry& weight, int group,
                 const Algorithm& algorithm) {
  Source source{group, {&weight}, find_slot(file, weight, kAverageSlot)};
  const std::vector<std::string>& slots = algorithm.slot_names();
  for (const std::string& slot : slots) {
    if (const SafetensorsEntry* moment = find_slot(file, weight, slot)) source.arrays.push_back(moment);
  }
  const std::string theirs =
      metadata_or(file, weight.name + "/optimizer", metadata_or(file, "optimizer", algorithm.name()));
  if (source.arrays.size() != 1 && theirs != algorithm.name()) {
    fail<CheckpointError>(
        "{} has the moments of {}, and the settings are for {}; give the settings of the run that wrote the "
        "file with --config",
        quote(weight.name), quote(theirs), quote(algorithm.name()));
  }
  if (source.arrays.size() != 1 + slots.size() && (source.arrays.size() != 1 || source.average != nullptr)) {
    fail<CheckpointError>("{} has only some of the moments [{}]; it needs all of them or none",
                          quote(weight.name), fmt::join(slots, ", "));
  }
  return source;
}

bool can_import(const SafetensorsEntry& entry) { return contains({"F32", "F16", "BF16"}, entry.dtype); }

// Quantized weights are integers too. They are matrices that are called weights, or have scales beside them.
bool is_integer_buffer(const SafetensorsReader& file, const SafetensorsEntry& entry) {
  const bool is_integer =
      entry.dtype.starts_with('I') || entry.dtype.starts_with('U') || entry.dtype == "BOOL";
  if (!is_integer || weight_of(file, entry) != nullptr) return false;
  if (entry.shape.size() < 2 || entry.dtype == "BOOL" || entry.dtype == "I64") return true;
  const std::string module = entry.name.substr(0, entry.name.rfind('.') + 1);
  if (entry.name.find("weight", module.size()) != std::string::npos) return false;
  auto other = std::ranges::lower_bound(file.entries(), module, {}, &SafetensorsEntry::name);
  for (; other != file.entries().end() && other->name.starts_with(module); ++other) {
    const std::string_view last = std::string_view(other->name).substr(module.size());
    if (last.find('.') == std::string_view::npos && last.find("scale") != std::string_view::npos)
      return false;
  }
  return true;
}

// Returns the names of those that are left out.
std::vector<std::string> check_types(const SafetensorsReader& file) {
  std::vector<std::string> buffers;
  for (const SafetensorsEntry& entry : file.entries()) {
    if (can_import(entry)) continue;
    if (!is_integer_buffer(file, entry)) {
      const bool may_be_codes = entry.dtype != "F64" && entry.dtype != "C64";
      fail<CheckpointError>("{} is {}; only F32, F16 and BF16 can be imported{}", quote(entry.name),
                            entry.dtype,
                            may_be_codes ? ". If it is quantized, run `fp8opt dequantize` first" : "");
    }
    buffers.push_back(entry.name);
  }
  return buffers;
}

std::vector<Source> find_sources(const SafetensorsReader& file, const Config& config,
                                 const Algorithms& algorithms) {
  std::vector<Source> sources;
  for (const SafetensorsEntry& entry : file.entries()) {
    if (!can_import(entry)) continue;
    const SafetensorsEntry* weight = weight_of(file, entry);
    if (weight != nullptr && !can_import(*weight)) {
      fail<CheckpointError>("{} belongs to {}, which is {}; only F32, F16 and BF16 weights can have moments",
                            quote(entry.name), quote(weight->name), weight->dtype);
    }
    const int group = group_of(file, config, weight != nullptr ? *weight : entry);
    if (weight == nullptr) {
      sources.push_back(source_of(file, entry, group, algorithms.of(group)));
      continue;
    }
    const std::vector<std::string>& slots = algorithms.of(group).slot_names();
    const std::string slot = entry.name.substr(weight->name.size() + 1);
    if (slot != kAverageSlot && std::ranges::count(slots, slot) == 0) {
      fail<CheckpointError>(
          "{} is not among the configured optimizer's slots, [{}], which are the moments that it keeps; give "
          "the settings of the run that wrote the file with --config",
          quote(entry.name), fmt::join(slots, ", "));
    }
  }
  return sources;
}

// If the file has any average, one that it lacks starts at the weight.
std::vector<GroupRecord> describe_groups(const Config& config, const Algorithms& algorithms,
                                         std::vector<Source>& sources) {
  const bool averaged =
      std::ranges::any_of(sources, [](const Source& each) { return each.average != nullptr; });
  std::vector<GroupRecord> groups;
  for (int index = 0; index < algorithms.group_count(); ++index) {
    const GroupSettings settings = settings_of_group(config, index);
    const Algorithm& algorithm = algorithms.of(index);
    groups.push_back({settings.name, hyperparameters_of(settings.optimizer), algorithm.name()});
    for (const Slot& slot : algorithm.slots()) groups.back().slots.push_back({slot.name, slot.kind});
    groups.back().averaged = averaged;
    if (averaged) groups.back().slots.push_back({kAverageSlot, SlotKind::exact});
  }
  for (Source& source : sources) {
    if (averaged && source.arrays.size() > groups[source.group].own_slot_count())
      source.arrays.push_back(source.average != nullptr ? source.average : source.arrays.front());
  }
  return groups;
}

void copy_entry(const SafetensorsReader& file, const SafetensorsEntry& entry, bool is_variance,
                DataWriter& writer, Piece& piece, std::size_t role, const OnProgress& on_progress) {
  const DType dtype = *dtype_from_safetensors(entry.dtype);
  HostChunk read;
  HostChunk widened;
  for (const Range range : chunks_of({0, element_count(entry.shape, entry.name)})) {
    read.reset({.dtype = dtype}, range);
    file.read(entry, code_bytes(dtype, range.begin), read.codes.data(), read.codes.size());
    const std::vector<float>& values = read.decode();
    const auto bad = std::ranges::find_if(
        values, [&](float value) { return !std::isfinite(value) || (is_variance && value < 0); });
    if (bad != values.end()) {
      fail<CheckpointError>(
          "element {} of {} is {}; weights and moments must be finite, and a variance cannot be negative",
          range.begin + (bad - values.begin()), quote(entry.name), *bad);
    }
    widened.reset({}, range);
    widened.encode(values.data());
    writer.write(piece, role, widened);
    on_progress(range.size());
  }
}

Config settings_for(const SafetensorsReader& file, const std::string& path, const ImportOptions& options) {
  if (!options.config_path.empty()) return Config::from_file(options.config_path, options.settings);
  if (file.metadata().contains("config"))
    return ResolvedConfig::from_json(file.metadata().at("config"), options.settings).config;
  // A load takes the settings only together with moments, so weights alone can do with the defaults.
  const auto is_slot = [&](const SafetensorsEntry& entry) { return weight_of(file, entry) != nullptr; };
  if (options.settings.overrides.empty() && std::ranges::any_of(file.entries(), is_slot))
    fail("{} holds moments but no settings; give them with --config or --set", quote(path));
  return ResolvedConfig::from_json("{}", options.settings).config;
}

Manifest describe_run(const SafetensorsReader& file, const std::string& path, const ImportOptions& options,
                      std::vector<Source>& sources) {
  Config config = settings_for(file, path, options);
  config.state = StatePrecision::fp32;
  for (ParameterGroup& group : config.groups) group.state.reset();
  const Algorithms algorithms(config, {});
  sources = find_sources(file, config, algorithms);
  Manifest manifest{.config = config.to_json(), .groups = describe_groups(config, algorithms, sources)};
  const std::optional<std::int64_t> step = options.step ? options.step : count_at(file, "step");
  const bool has_moments = std::ssize(sources) != std::ranges::count_if(file.entries(), can_import);
  if (has_moments && !step)
    fail("{} has moments but no step count, which they need; give it with --step", quote(path));
  const auto needs_none = [&](const Source& source) { return algorithms.of(source.group).slots().empty(); };
  manifest.optimizer_state = has_moments || (step && std::ranges::all_of(sources, needs_none));
  for (GroupRecord& group : manifest.groups) {
    if (!manifest.optimizer_state) group.slots.clear();
  }
  manifest.counts.applied = step.value_or(0);
  manifest.scaler = {.scale = static_cast<float>(config.loss_scale.initial),
                     .overflows_left = config.loss_scale.hysteresis};
  manifest.ranks.resize(1);
  return manifest;
}

TensorRecord describe_tensor(const SafetensorsReader& file, const Manifest& manifest, const Source& source,
                             CutPool& cuts) {
  const SafetensorsEntry& weight = *source.arrays.front();
  const auto [name, expert] = key_of(weight.name);
  TensorRecord tensor{.name = name,
                      .expert = expert,
                      .shape = weight.shape,
                      .group = source.group,
                      .frozen = source.arrays.size() <= manifest.groups[source.group].slots.size()};
  if (!tensor.frozen)
    tensor.counts.updates = count_at(file, weight.name + "/step").value_or(manifest.counts.applied);
  if (tensor.size() != 0) {
    tensor.pieces.push_back(
        {cuts.share({weight.shape, {}, {0, tensor.size()}, std::vector<ArrayFormat>(source.arrays.size())})});
  }
  return tensor;
}

}  // namespace

ImportResult import_checkpoint(const std::string& input, const std::string& output,
                               const ImportOptions& options) {
  const IeeeMode ieee;
  if (options.step.value_or(0) < 0) fail("--step is {}, not a count", *options.step);
  CutPool cuts;
  const auto files = make_posix_file_system();
  const SafetensorsReader file(*files, input);
  require_no_checkpoint_at(output);
  std::vector<std::string> left_out = check_types(file);
  if (!left_out.empty() && left_out.size() == file.entries().size())
    fail<CheckpointError>("{} holds only integers, and no weights", quote(input));
  std::vector<Source> sources;
  Manifest manifest = describe_run(file, input, options, sources);
  require_within_limits(std::ssize(sources), std::ssize(sources));
  for (const Source& source : sources)
    manifest.tensors.push_back(describe_tensor(file, manifest, source, cuts));

  const OnProgress on_progress =
      options.start_stage("importing", total_elements(manifest, select_tensors(manifest)));
  write_checkpoint(files, {output}, manifest, [&](DataWriter& writer) {
    for (std::size_t index = 0; index < sources.size(); ++index) {
      for (Piece& piece : manifest.tensors[index].pieces) {
        for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role) {
          const bool is_variance =
              role != 0 && manifest.groups[sources[index].group].slots[role - 1].kind == SlotKind::variance;
          copy_entry(file, *sources[index].arrays[role], is_variance, writer, piece, role, on_progress);
        }
      }
    }
  });
  return {std::move(manifest), std::move(left_out)};
}

}  // namespace fp8opt::detail
