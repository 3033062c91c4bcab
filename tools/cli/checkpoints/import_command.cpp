#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/text.h"
#include "checkpoint/io/data_writer.h"
#include "fp8opt/detail/optimizer/rules.h"
#include "tools/cli/checkpoints/input.h"
#include "tools/cli/progress.h"

namespace fp8opt::cli {
namespace {

using detail::fail;
using detail::quote;
using detail::SafetensorsEntry;
using detail::SafetensorsReader;

std::optional<std::int64_t> count_in(std::string_view text) {
  std::int64_t count = -1;
  const char* end = text.end();
  return std::from_chars(text.begin(), end, count).ptr == end && count >= 0 ? std::optional(count)
                                                                            : std::nullopt;
}

std::optional<std::int64_t> count_at(const SafetensorsReader& file, const std::string& key) {
  if (!file.metadata().contains(key)) return std::nullopt;
  const std::optional<std::int64_t> count = count_in(file.metadata().at(key));
  if (!count)
    fail<CheckpointError>("{} in the metadata is {}, not a count", quote(key),
                          quote(file.metadata().at(key)));
  return count;
}

// The reverse of label_of.
detail::TensorKey key_of(const std::string& label) {
  constexpr std::string_view kMarker = "[expert ";
  const std::size_t at = label.rfind(kMarker);
  if (at == std::string::npos || !label.ends_with(']')) return {label, -1};
  const std::size_t digits = at + kMarker.size();
  const std::optional<std::int64_t> expert =
      count_in(std::string_view(label).substr(digits, label.size() - 1 - digits));
  return expert ? detail::TensorKey{label.substr(0, at), *expert} : detail::TensorKey{label, -1};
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
                detail::DataWriter& writer, detail::Piece& piece, std::size_t role, Progress& progress) {
  const DType dtype = *detail::dtype_from_safetensors(entry.dtype);
  detail::HostChunk read;
  detail::HostChunk widened;
  for (const detail::Range range : detail::chunks_of({0, detail::element_count(entry.shape, entry.name)})) {
    read.reset({.dtype = dtype}, range);
    file.read(entry, detail::code_bytes(dtype, range.begin), read.codes.data(), read.codes.size());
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
    progress.advance(range.size());
  }
}

class ImportCommand final : public Command {
 public:
  Usage usage() override {
    return {
        "Make a checkpoint from plain safetensors of weights and moments",
        {{"IN", &in_, "A safetensors file laid out as `fp8opt export` writes it", true},
         {"OUT", &out_, "The new checkpoint's directory", true},
         {"--config", &config_path_, "The settings to go on with; by default those in the file's metadata"},
         {"--step", &step_, "The number of steps applied so far; by default the metadata's"}},
        "Weights are NAME, and Adam's moments NAME/m and NAME/v. A weight without moments starts them at "
        "zero.\n"
        "The checkpoint has fp32 state, which a load converts to the configured precision.\n\n"
        "Example:\n  fp8opt import adamw.safetensors run/last --config ds_config.json"};
  }

  ExitCode run(Report& report) override {
    const auto files = detail::make_posix_file_system();
    const SafetensorsReader file(*files, in_);
    require_no_checkpoint_at(out_);
    std::vector<Source> sources;
    Manifest manifest = describe_run(file, sources);
    detail::require_within_limits(std::ssize(sources), std::ssize(sources));
    for (const Source& source : sources) manifest.tensors.push_back(describe_tensor(file, manifest, source));

    Progress progress("importing", total_elements(manifest, select_tensors(manifest, "")));
    write_checkpoint(files, {out_}, manifest, [&](detail::DataWriter& writer) {
      for (std::size_t index = 0; index < sources.size(); ++index) {
        for (detail::Piece& piece : manifest.tensors[index].pieces) {
          for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role) {
            const bool is_variance =
                role != 0 && manifest.groups[0].slots[role - 1].kind == SlotKind::variance;
            copy_entry(file, *sources[index][role], is_variance, writer, piece, role, progress);
          }
        }
      }
    });
    report.field("output", out_);
    report.field("step", manifest.step());
    report.field("optimizer", manifest.optimizer());
    report.field("optimizer_state", manifest.optimizer_state);
    report.field("tensor_count", manifest.tensors.size());
    return ExitCode::fine;
  }

 private:
  Config read_config(const SafetensorsReader& file) const {
    if (!config_path_.empty()) return Config::from_file(config_path_);
    if (!file.metadata().contains("config"))
      fail("{} holds no settings; give them with --config", quote(in_));
    return ResolvedConfig::from_json(file.metadata().at("config")).config;
  }

  std::optional<std::int64_t> read_step(const SafetensorsReader& file) const {
    if (step_.empty()) return count_at(file, "step");
    if (!count_in(step_)) fail("--step is {}, not a count", quote(step_));
    return count_in(step_);
  }

  Manifest describe_run(const SafetensorsReader& file, std::vector<Source>& sources) const {
    Config config = read_config(file);
    config.state = StatePrecision::fp32;
    const Rule rule = detail::built_in_rule(config.optimizer);
    Manifest manifest{.config = config.to_json(), .groups = {{"", rule.hyperparameters, rule.name}}};
    std::vector<std::string> slots;
    for (const Slot& slot : rule.slots) {
      slots.emplace_back(slot.name);
      manifest.groups[0].slots.push_back({slot.name, slot.kind});
    }
    sources = find_sources(file, slots);
    const std::optional<std::int64_t> step = read_step(file);
    const bool has_moments = sources.size() != file.entries().size();
    if (has_moments && !step)
      fail("{} has moments but no step count, which they need; give it with --step", quote(in_));
    if (const auto named = file.metadata().find("optimizer");
        has_moments && named != file.metadata().end() && named->second != rule.name) {
      fail<CheckpointError>("{} has the moments of {}, and the settings are for {}", quote(in_),
                            quote(named->second), quote(rule.name));
    }
    manifest.optimizer_state = has_moments || (slots.empty() && step);
    if (!manifest.optimizer_state) manifest.groups[0].slots.clear();
    manifest.counts.applied = step.value_or(0);
    manifest.scaler = {.scale = static_cast<float>(config.loss_scale.initial),
                       .overflows_left = config.loss_scale.hysteresis};
    manifest.ranks.resize(1);
    return manifest;
  }

  TensorRecord describe_tensor(const SafetensorsReader& file, const Manifest& manifest,
                               const Source& source) {
    const SafetensorsEntry& weight = *source.front();
    const auto [name, expert] = key_of(weight.name);
    TensorRecord tensor{.name = name,
                        .expert = expert,
                        .shape = weight.shape,
                        .frozen = source.size() <= manifest.groups[0].slots.size()};
    if (!tensor.frozen)
      tensor.counts.updates = count_at(file, weight.name + "/step").value_or(manifest.counts.applied);
    if (tensor.size() != 0) {
      tensor.pieces.push_back({cuts_.share(
          {weight.shape, {}, {0, tensor.size()}, std::vector<detail::ArrayFormat>(source.size())})});
    }
    return tensor;
  }

  std::string in_;
  std::string out_;
  std::string config_path_;
  std::string step_;
  detail::CutPool cuts_;
};

}  // namespace

std::unique_ptr<Command> make_import_command() { return std::make_unique<ImportCommand>(); }

}  // namespace fp8opt::cli
