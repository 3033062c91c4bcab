#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/float_mode.h"
#include "base/spelling.h"
#include "base/text.h"
#include "checkpoint/io/data_writer.h"
#include "optimizer/algorithm.h"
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

// The entries of one parameter: its weight, then all of its moments or none.
using Source = std::vector<const SafetensorsEntry*>;

bool is_moment(const SafetensorsReader& file, const SafetensorsEntry& entry,
               const std::vector<std::string>& slots) {
  const std::size_t slash = entry.name.rfind('/');
  if (slash == std::string::npos || file.find(entry.name.substr(0, slash)) == nullptr) return false;
  if (std::ranges::count(slots, entry.name.substr(slash + 1)) == 0) {
    fail<CheckpointError>("{} is not among the configured optimizer's slots, [{}]", quote(entry.name),
                          fmt::join(slots, ", "));
  }
  return true;
}

std::vector<Source> find_sources(const SafetensorsReader& file, const std::vector<std::string>& slots) {
  std::vector<Source> sources;
  for (const SafetensorsEntry& entry : file.entries()) {
    if (entry.dtype != "F32" && entry.dtype != "F16" && entry.dtype != "BF16") {
      fail<CheckpointError>("{} is {}; only F32, F16 and BF16 can be imported", quote(entry.name),
                            entry.dtype);
    }
    if (is_moment(file, entry, slots)) continue;
    Source& source = sources.emplace_back(1, &entry);
    for (const std::string& slot : slots) {
      const SafetensorsEntry* moment = file.find(entry.name + "/" + slot);
      if (moment != nullptr && moment->shape == entry.shape) source.push_back(moment);
      if (moment != nullptr && moment->shape != entry.shape) {
        fail<CheckpointError>("{} has another shape than its weight", quote(moment->name));
      }
    }
    if (source.size() != 1 && source.size() != 1 + slots.size()) {
      fail<CheckpointError>("{} has only some of the moments [{}]", quote(entry.name),
                            fmt::join(slots, ", "));
    }
  }
  return sources;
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
      fail<CheckpointError>("element {} of {} is {}", range.begin + (bad - values.begin()), quote(entry.name),
                            *bad);
    }
    widened.reset({}, range);
    widened.encode(values.data());
    writer.write(piece, role, widened);
    on_progress(range.size());
  }
}

Manifest describe_run(const SafetensorsReader& file, const std::string& path, const ImportOptions& options,
                      std::vector<Source>& sources) {
  if (options.config_path.empty() && !file.metadata().contains("config"))
    fail("{} holds no settings; give them with --config", quote(path));
  Config config = options.config_path.empty() ? ResolvedConfig::from_json(file.metadata().at("config")).config
                                              : Config::from_file(options.config_path);
  config.state = StatePrecision::fp32;
  const Algorithm algorithm(config.optimizer);
  Manifest manifest{.config = config.to_json(),
                    .groups = {{"", algorithm.hyperparameters(), algorithm.name()}}};
  for (const Slot& slot : algorithm.slots()) manifest.groups[0].slots.push_back({slot.name, slot.kind});
  sources = find_sources(file, algorithm.slot_names());
  const std::optional<std::int64_t> step = options.step ? options.step : count_at(file, "step");
  const bool has_moments = sources.size() != file.entries().size();
  if (has_moments && !step)
    fail("{} has moments but no step count, which they need; give it with --step", quote(path));
  if (const auto named = file.metadata().find("optimizer");
      has_moments && named != file.metadata().end() && named->second != algorithm.name()) {
    fail<CheckpointError>("{} has the moments of {}, and the settings are for {}", quote(path),
                          quote(named->second), quote(algorithm.name()));
  }
  manifest.optimizer_state = has_moments || (algorithm.slots().empty() && step);
  if (!manifest.optimizer_state) manifest.groups[0].slots.clear();
  manifest.counts.applied = step.value_or(0);
  manifest.scaler = {.scale = static_cast<float>(config.loss_scale.initial),
                     .overflows_left = config.loss_scale.hysteresis};
  manifest.ranks.resize(1);
  return manifest;
}

TensorRecord describe_tensor(const SafetensorsReader& file, const Manifest& manifest, const Source& source,
                             CutPool& cuts) {
  const SafetensorsEntry& weight = *source.front();
  const auto [name, expert] = key_of(weight.name);
  TensorRecord tensor{.name = name,
                      .expert = expert,
                      .shape = weight.shape,
                      .frozen = source.size() <= manifest.groups[0].slots.size()};
  if (!tensor.frozen)
    tensor.counts.updates = count_at(file, weight.name + "/step").value_or(manifest.counts.applied);
  if (tensor.size() != 0) {
    tensor.pieces.push_back(
        {cuts.share({weight.shape, {}, {0, tensor.size()}, std::vector<ArrayFormat>(source.size())})});
  }
  return tensor;
}

}  // namespace

Manifest import_checkpoint(const std::string& input, const std::string& output,
                           const ImportOptions& options) {
  const IeeeMode ieee;
  if (options.step.value_or(0) < 0) fail("--step is {}, not a count", *options.step);
  CutPool cuts;
  const auto files = make_posix_file_system();
  const SafetensorsReader file(*files, input);
  require_no_checkpoint_at(output);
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
          const bool is_variance = role != 0 && manifest.groups[0].slots[role - 1].kind == SlotKind::variance;
          copy_entry(file, *sources[index][role], is_variance, writer, piece, role, on_progress);
        }
      }
    }
  });
  return manifest;
}

}  // namespace fp8opt::detail
