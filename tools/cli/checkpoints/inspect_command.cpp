#include <algorithm>
#include <map>

#include "base/text.h"
#include "checkpoint/reshard/transfer.h"
#include "optimizer/state_layout.h"
#include "tools/cli/checkpoints/array_stats.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {
namespace {

using detail::label_of;

Cell scaler_cell(const Config& config, const detail::ScalerRecord& scaler) {
  const LossScaleConfig& rules = config.loss_scale;
  std::string text = "static";
  if (rules.dynamic) {
    text = fmt::format("dynamic, floor {}, {} of {} clean steps towards growth, hysteresis {} of {}",
                       rules.min, scaler.clean_steps, rules.window, scaler.overflows_left, rules.hysteresis);
  }
  if (scaler.override_scale) text += fmt::format("; overridden, and {} otherwise", scaler.scale);
  return {RawJson{fmt::format(
              R"({{"dynamic": {}, "overridden": {}, "clean_steps": {}, "overflows_left": {}}})",
              rules.dynamic, scaler.override_scale.has_value(), scaler.clean_steps, scaler.overflows_left)},
          text};
}

void add_summary(const CheckpointReader& reader, const Config& config, Report& report) {
  const Manifest& manifest = reader.manifest();
  std::int64_t parameters = 0;
  std::int64_t frozen = 0;
  std::int64_t bytes = 0;
  for (const TensorRecord& tensor : manifest.tensors) {
    parameters += tensor.stored_size();
    frozen += tensor.frozen ? tensor.stored_size() : 0;
    bytes += tensor.bytes();
  }
  name_input(reader, report);
  report.field("skipped_steps", manifest.counts.skipped);
  report.field("optimizer", manifest.optimizer());
  report.field("optimizer_state", manifest.optimizer_state);
  report.field("finite", manifest.finite);
  report.field("state", detail::name_of(config.state));
  report.field("loss_scale", manifest.scaler.override_scale.value_or(manifest.scaler.scale));
  report.field("scaler", scaler_cell(config, manifest.scaler));
  report.field("gradient_clipping", config.gradient_clipping);
  if (!manifest.history.empty()) {
    report.field("last_lr", manifest.history.back().lr);
    report.field("last_grad_norm", manifest.history.back().grad_norm);
    if (const std::optional<double> loss = manifest.history.back().loss) report.field("last_loss", *loss);
  }
  if (manifest.groups.front().averaged) report.field("weight_average", config.weight_average);
  if (manifest.spike_guard) {
    report.field("spike_threshold", config.spike_threshold);
    report.field("mean_recent_norm", manifest.spike_guard->mean_norm);
  }
  report.field("ranks", manifest.ranks.size());
  report.field("parameters", parameters);
  if (frozen != 0) report.field("frozen_parameters", frozen);
  report.field("tensor_bytes", bytes_cell(bytes));
  report.field("bytes_per_parameter", parameters == 0 ? 0.0 : static_cast<double>(bytes) / parameters);
  if (manifest.user_data) report.field("user_data_bytes", bytes_cell(manifest.user_data->bytes));
  report.json_only("config", Cell(RawJson{manifest.config}, ""));
}

Table groups_table(const Manifest& manifest, const Config& config) {
  std::vector<std::int64_t> tensors(manifest.groups.size());
  for (const TensorRecord& tensor : manifest.tensors) tensors[tensor.group] += tensor.frozen ? 0 : 1;
  Table table{{"group", "lr", "weight_decay", "beta1", "beta2", "eps", "optimizer", "state", "tensor_count"}};
  for (const detail::GroupRecord& group : manifest.groups) {
    const std::string& name = group.name;
    const Hyperparameters& rates = group.hyperparameters;
    const auto unless_muon = [&](double value) { return is_muon(group) ? Cell(value, "-") : Cell(value); };
    table.rows.push_back({Cell(name, name.empty() ? "(default)" : name), rates.lr, rates.weight_decay,
                          rates.beta1, unless_muon(rates.beta2), unless_muon(rates.eps), group.optimizer,
                          detail::name_of(saved_settings(config, group).state), tensors[table.rows.size()]});
  }
  // Muon comes with groups for what it leaves to AdamW, whether or not it leaves anything.
  if (detail::uses_muon(config))
    std::erase_if(table.rows, [](const std::vector<Cell>& row) { return row.back().text == "0"; });
  return table;
}

// The columns "weight", "master" and one for each slot.
std::vector<std::string> formats_of(const Manifest& manifest, const TensorRecord& tensor,
                                    const std::vector<std::string>& slots) {
  std::vector<std::string> formats{format_text(tensor.weight_dtype, tensor.weight_scaling)};
  formats.push_back(tensor.frozen ? "frozen" : format_text(tensor, 0));
  const std::vector<detail::SlotRecord>& own = manifest.slots(tensor);
  for (const std::string& name : slots) {
    const auto slot = std::ranges::find(own, name, &detail::SlotRecord::name);
    formats.push_back(slot == own.end() ? "-" : format_text(tensor, slot - own.begin() + 1));
  }
  return formats;
}

Table formats_table(const Manifest& manifest) {
  struct Total {
    std::int64_t tensors = 0;
    std::int64_t parameters = 0;
    std::int64_t bytes = 0;
  };
  const std::vector<std::string> slots = manifest.slot_names();
  std::map<std::vector<std::string>, Total> totals;
  for (const TensorRecord& tensor : manifest.tensors) {
    if (tensor.pieces.empty()) continue;
    Total& total = totals[formats_of(manifest, tensor, slots)];
    ++total.tensors;
    total.parameters += tensor.stored_size();
    total.bytes += tensor.bytes();
  }
  Table table{{"weight", "master"}};
  table.columns.insert(table.columns.end(), slots.begin(), slots.end());
  table.columns.insert(table.columns.end(), {"tensor_count", "parameters", "bytes_per_parameter"});
  for (const auto& [formats, total] : totals) {
    auto& row = table.rows.emplace_back(formats.begin(), formats.end());
    row.insert(row.end(),
               {total.tensors, total.parameters, static_cast<double>(total.bytes) / total.parameters});
  }
  return table;
}

std::vector<Cell> tensor_row(const Manifest& manifest, const TensorRecord& tensor) {
  const std::string& group = manifest.groups[tensor.group].name;
  std::vector<std::string> notes;
  if (tensor.frozen) notes.emplace_back("frozen");
  if (!group.empty()) notes.push_back("group " + group);
  for (const std::string& alias : tensor.aliases) notes.push_back("also " + alias);
  if (tensor.drifted) notes.emplace_back("replicas drifted");
  if (tensor.stored_size() != tensor.size()) notes.emplace_back("saved in part");
  return {label_of(tensor.key()),
          shape_cell(tensor.shape),
          format_text(tensor.weight_dtype, tensor.weight_scaling),
          format_text(tensor, 0),
          tensor.pieces.size(),
          tensor.counts.updates,
          tensor.counts.overflows,
          bytes_cell(tensor.bytes()),
          list_cell(notes),
          tensor.frozen,
          group,
          list_cell(tensor.aliases),
          tensor.drifted,
          tensor.stored_size(),
          tensor.frozen ? Cell() : Cell(manifest.groups[tensor.group].optimizer)};
}

Table tensors_table(const std::shared_ptr<const CheckpointReader>& reader, const std::string& filter) {
  Table table{{"name", "shape", "weight", "master", "pieces", "updates", "overflows", "bytes", "notes"}};
  table.text_only = {"notes"};
  table.json_only = {"frozen", "group", "aliases", "drifted", "saved_elements", "optimizer"};
  table.columns.insert(table.columns.end(), table.json_only.begin(), table.json_only.end());
  const std::vector<const TensorRecord*> tensors = select_tensors(reader->manifest(), filter);
  table.made_rows = tensors.size();
  table.make_row = [reader, tensors](std::size_t row) {
    return tensor_row(reader->manifest(), *tensors[row]);
  };
  return table;
}

class InspectCommand final : public Command {
 public:
  Usage usage() override {
    return {"Show a checkpoint's step, settings, formats and tensors",
            {path_option(path_),
             filter_option(filter_),
             {"--values", &values_of_,
              "Instead of the overview, print values of the tensor with this name: its master weights and "
              "its moments."},
             {"--first", &first_,
              "With --values, the index of the first element to print, in row-major order. Default: 0."},
             {"--count", &count_, "With --values, the number of elements to print."}},
            "A master is the precise copy of a weight that the optimizer updates, and a slot is another "
            "array of its state, such as Adam's m or v. The running average of the weights is a slot called "
            "weight_average. Under Muon, beta1 is the momentum. An expert's tensor is named like "
            "'mlp.up[expert 3]'.\n\n"
            "The format e4m3/flat_128 means E4M3 numbers with one scale for each 128 elements. bf16+8 is a "
            "master that consists of the bf16 weight and 8 more bits; with 16 more it is shown as f32. The "
            "compact state keeps m as direction_5/flat_128 and v as root_11/flat_128.\n\n"
            "The command is quick, since it reads no tensor's data except for --values. `fp8opt verify` "
            "checks the data.",
            {"fp8opt inspect run/last --filter 'blocks.0.*'",
             "fp8opt inspect run/last --values blocks.0.mlp.up --first 768 --count 8"}};
  }

  ExitCode run(Report& report) override {
    const std::shared_ptr<const CheckpointReader> reader = open_checkpoint(path_);
    if (!values_of_.empty()) {
      add_values(*reader, report);
      return ExitCode::fine;
    }
    const Config config = saved_config(reader->manifest());
    add_summary(*reader, config, report);
    report.table("groups", groups_table(reader->manifest(), config));
    report.table("formats", formats_table(reader->manifest()));
    report.table("tensors", tensors_table(reader, filter_));
    return ExitCode::fine;
  }

 private:
  static constexpr std::int64_t kMostValues = 100'000;

  void add_values(const CheckpointReader& reader, Report& report) const {
    const TensorRecord& tensor = *choose_array(reader.manifest(), values_of_, "master").tensor;
    if (count_ < 1 || count_ > kMostValues) {
      detail::fail("--count is {}, not from 1 to {}; `fp8opt export` writes whole tensors", count_,
                   kMostValues);
    }
    if (first_ < 0 || first_ >= tensor.size()) {
      detail::fail("--first is {}, and the tensor has {} elements", first_, tensor.size());
    }
    verify_tensors(reader, {&tensor}, show_progress);
    const detail::Range range{first_, std::min(first_ + count_, tensor.size())};
    Table table{{"index"}};
    for (std::int64_t index = range.begin; index < range.end; ++index) table.rows.push_back({index});
    std::vector<float> values(range.size());
    const std::vector<std::string> roles = reader.manifest().roles(tensor);
    for (std::size_t role = 0; role < roles.size(); ++role) {
      table.columns.push_back(roles[role]);
      read_floats(reader, tensor, role, {{}, range}, values.data());
      for (std::size_t row = 0; row < values.size(); ++row) {
        table.rows[row].emplace_back(static_cast<double>(values[row]), fmt::format("{}", values[row]));
      }
    }
    name_input(reader, report);
    report.field("name", label_of(tensor.key()));
    report.field("shape", shape_cell(tensor.shape));
    report.table("values", std::move(table));
  }

  std::string path_;
  std::string filter_;
  std::string values_of_;
  std::int64_t first_ = 0;
  std::int64_t count_ = 16;
};

}  // namespace

std::unique_ptr<Command> make_inspect_command() { return std::make_unique<InspectCommand>(); }

}  // namespace fp8opt::cli
