#include "tools/cli/plan/plan_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "base/spelling.h"
#include "base/text.h"
#include "optimizer/state_layout.h"
#include "runtime/config/names.h"
#include "tools/cli/config/cells.h"
#include "tools/cli/plan/remedies.h"

namespace fp8opt::cli {
namespace {

// 124439808 reads "124,439,808".
Cell count_cell(std::int64_t count) { return {count, fmt::format("{}", fmt::group_digits(count))}; }

std::string size_text(std::int64_t bytes) { return bytes_cell(bytes).text; }

// The weights that share a name across layers and experts, a shape, and a fate.
struct WeightKind {
  std::string pattern;
  std::vector<std::int64_t> shape;
  WeightChoice choice;
  std::int64_t tensors = 0;
  std::int64_t parameters = 0;
};

std::string without_numbers(const std::string& name) {
  detail::Words parts = detail::split(name, ".");
  std::ranges::replace_if(
      parts, [](std::string_view part) { return detail::parse_count(part).has_value(); }, "*");
  return fmt::format("{}", fmt::join(parts, "."));
}

// Vectors are many and small, so they share one row.
std::vector<WeightKind> weight_kinds(const ModelDescription& model, const LayerPolicy& policy) {
  std::vector<WeightKind> kinds;
  std::map<std::tuple<std::string, std::vector<std::int64_t>, std::string>, std::size_t> places;
  for (const WeightDescription& weight : model.weights) {
    const bool vector = weight.shape.size() <= 1;
    const WeightKind fresh{vector ? "norms and biases" : without_numbers(weight.name),
                           vector ? std::vector<std::int64_t>{} : weight.shape,
                           policy.choose(weight.name, weight.shape)};
    const auto [place, is_new] =
        places.try_emplace({fresh.pattern, fresh.shape, fresh.choice.reason}, kinds.size());
    if (is_new) kinds.push_back(fresh);
    kinds[place->second].tensors += weight.copies;
    kinds[place->second].parameters += weight.copies * weight.size();
  }
  std::stable_partition(kinds.begin(), kinds.end(),
                        [](const WeightKind& kind) { return kind.choice.low_precision(); });
  return kinds;
}

std::string verdict_text(const std::optional<Footprint>& footprint, std::string_view state,
                         const std::optional<GpuRoom>& gpu) {
  if (!footprint) return "The run cannot start: the minimal state does not take block-scaled weights.";
  const std::string needs =
      fmt::format("With the {} state a rank needs {}", state, size_text(footprint->needed()));
  if (!gpu) return needs + " before activations. Give --gpu or --gpu-memory to learn whether that fits.";
  const std::int64_t left = gpu->memory - footprint->needed();
  const bool fits = left >= gpu->activations;
  const std::string start = fmt::format("The run {} the {}. {} of its {}", fits ? "fits" : "does not fit",
                                        gpu->name, needs, size_text(gpu->memory));
  if (left < 0) return start + ", before activations.";
  if (fits) return fmt::format("{}, which leaves {} for activations.", start, size_text(left));
  return fmt::format("{}, which leaves only {} for activations, where --activations asks for {}.", start,
                     size_text(left), size_text(gpu->activations));
}

Table remedy_table(const std::vector<Remedy>& remedies, std::int64_t memory) {
  Table table{{"options", "needed", "left", "host_state", "price"}};
  table.json_only = {"host_state"};
  for (const auto& [options, price, footprint] : remedies) {
    if (footprint.host_state != 0) table.json_only.clear();
    table.rows.push_back({options, bytes_cell(footprint.needed()), bytes_cell(memory - footprint.needed()),
                          bytes_cell(footprint.host_state), price});
  }
  return table;
}

std::vector<Cell> memory_row(std::string_view name, const Footprint& footprint, std::int64_t parameters) {
  return {name,
          static_cast<double>(footprint.unsharded) / static_cast<double>(parameters),
          bytes_cell(footprint.weights),
          bytes_cell(footprint.gradients),
          bytes_cell(footprint.state),
          bytes_cell(footprint.lasting()),
          bytes_cell(footprint.checkpoint),
          bytes_cell(footprint.host_state)};
}

}  // namespace

void report_fit(Report& report, const PlannedModel& model, const RunOptions& options,
                const std::optional<GpuRoom>& gpu) {
  const RunSetup setup = options.resolve();
  const std::string_view state = detail::name_of(setup.config.state);
  const std::optional<Footprint> footprint = model.footprint(setup);
  const bool fits = gpu && footprint && footprint->needed() <= gpu->memory - gpu->activations;
  report.line(verdict_text(footprint, state, gpu));
  report.json_only("fits", gpu || !footprint ? Cell(fits) : Cell());
  report.json_only("state", Cell(state));
  report.json_only("needed", footprint ? Cell(footprint->needed()) : Cell());
  report.json_only("gpu_memory", gpu ? Cell(gpu->memory) : Cell());
  report.json_only("left", gpu && footprint ? Cell(gpu->memory - footprint->needed()) : Cell());
  report.json_only("activations", gpu ? Cell(gpu->activations) : Cell());

  Table remedies;
  if (gpu && !fits) {
    remedies = remedy_table(find_remedies(model, options, gpu->memory - gpu->activations), gpu->memory);
    report.line(fmt::format(
        fmt::runtime(remedies.empty()
                         ? "No setting or number of ranks that was tried leaves {} for activations."
                         : "Each of these leaves at least {} for activations. The least drastic is first."),
        size_text(gpu->activations)));
  }
  report.table("remedies", std::move(remedies));
  if (gpu)
    report.line(
        "Activations are not calculated. CUDA itself and the buffers for communication also take from what "
        "is left.");
  report.line();
}

void report_weights(Report& report, const ModelDescription& model, const LayerPolicy& policy) {
  Table table{{"name", "shape", "tensor_count", "parameters", "stored", "product", "reason"}};
  std::int64_t tensors = 0;
  std::int64_t low_precision = 0;
  for (const WeightKind& kind : weight_kinds(model, policy)) {
    const WeightChoice& choice = kind.choice;
    table.rows.push_back({kind.pattern, kind.shape.empty() ? Cell() : shape_cell(kind.shape), kind.tensors,
                          count_cell(kind.parameters), format_cell(choice.stored),
                          format_cell(choice.product), choice.low_precision() ? Cell() : choice.reason});
    tensors += kind.tensors;
    low_precision += choice.low_precision() ? kind.parameters : 0;
  }
  report.field("tensor_count", count_cell(tensors));
  report.field("parameters", count_cell(model.parameters()));
  report.field("low_precision_parameters", count_cell(low_precision));
  report.table("weights", std::move(table));
}

void report_groups(Report& report, const PlannedModel& model, const Config& config) {
  Table table{{"group", "optimizer", "own_state", "tensor_count", "parameters"}};
  bool has_named = false;
  for (const GroupShare& share : model.group_shares()) {
    if (share.tensors == 0) {
      const auto given = std::ranges::find(config.groups, share.name, &ParameterGroup::name);
      if (given != config.groups.end() && !given->patterns.empty())
        report.notice(fmt::format("the group {} gets no tensor", detail::quote(share.name)));
      continue;
    }
    table.rows.push_back({Cell(share.name, share.name.empty() ? "(default)" : share.name), share.optimizer,
                          share.own_state ? Cell(detail::name_of(*share.own_state)) : Cell(), share.tensors,
                          count_cell(share.parameters)});
    has_named = has_named || !share.name.empty();
  }
  if (!has_named) return report.json_only("groups", std::move(table));
  report.table("groups", std::move(table));
}

void report_memory(Report& report, const PlannedModel& model, std::int64_t parameters, RunSetup setup) {
  Config& config = setup.config;
  Table table{{"state", "bytes_per_parameter", "weights", "gradients", "optimizer_state", "total",
               "checkpoint", "host_state"}};
  if (config.offload == 0) table.json_only = {"host_state"};
  table.rows.push_back(memory_row("mixed-precision AdamW", model.mixed_precision_adamw(setup), parameters));
  bool lacks_minimal = false;
  std::int64_t muon_scratch = 0;
  for (const std::string_view name : detail::kStateNames.names) {
    config.state = *detail::kStateNames.find(name);
    const std::optional<Footprint> footprint = model.footprint(setup);
    lacks_minimal = lacks_minimal || !footprint;
    if (!footprint) continue;
    table.rows.push_back(memory_row(name, *footprint, parameters));
    muon_scratch = footprint->muon_scratch;
  }
  report.line("Memory per rank, without activations and communication buffers, and the whole checkpoint:");
  report.table("memory", std::move(table));
  if (config.weight_average != 0) report.line("The states include the average of the weights.");
  if (lacks_minimal) report.line("The minimal state does not take block-scaled weights.");
  if (config.gradients != GradientMode::borrowed) {
    report.line(fmt::format(
        "Gradients are {}. The training loop still needs room for its largest gradient, {} for a whole "
        "tensor.",
        detail::kGradientModeNames.name(config.gradients), size_text(model.largest_gradient_bytes())));
  }
  if (muon_scratch != 0)
    report.line(fmt::format("Muon's working memory takes up to {} more. Its FLOPs are left out.",
                            size_text(muon_scratch)));
  if (config.offload != 0) report.line("The total is the GPU's, and leaves out the state in host memory.");
  report.line();

  report.json_only("gradient_mode", Cell(detail::kGradientModeNames.name(config.gradients)));
  report.json_only("held_dtype", config.gradients == GradientMode::held
                                     ? Cell(detail::name_of(config.held_dtype))
                                     : Cell());
  report.json_only("weight_average", Cell(config.weight_average));
  report.json_only("offload", Cell(config.offload));
  report.json_only("largest_gradient", bytes_cell(model.largest_gradient_bytes()));
  report.json_only("muon_scratch", bytes_cell(muon_scratch));
}

void report_flops(Report& report, const ModelDescription& model, const PlannedStep& step,
                  std::optional<double> peak, std::int64_t ranks) {
  const std::int64_t sequence = step.sequence != 0 ? step.sequence : model.context_length;
  if (!model.shape || sequence == 0) {
    report.json_only("flops_per_step", Cell());
    report.notice("the FLOPs are unknown, because " +
                  (model.shape ? "neither --sequence nor the config gives a length" : model.why_no_shape));
    return;
  }
  const Flops flops = step_flops(*model.shape, step.batch, sequence,
                                 step.recomputes ? Pass::training_with_recomputation : Pass::training);
  report.field("batch", step.batch);
  report.field("sequence", sequence);
  report.field("flops_per_step", flops.total());
  report.field("attention_flops", flops.attention);
  report.field("mlp_flops", flops.mlp);
  report.field("logit_flops", flops.logits);
  if (model.shape->moe_layers > 0) {
    report.field("router_flops", flops.routers);
    report.field("shared_expert_flops", flops.shared_experts);
  }
  if (!peak) return;
  report.field("peak_tflops", *peak / 1e12);
  report.field("seconds_per_step_at_peak", flops.total() / (*peak * static_cast<double>(ranks)));
}

}  // namespace fp8opt::cli
