#include "runtime/resume/run_load.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/require.h"
#include "base/text.h"
#include "runtime/resume/settings.h"

namespace fp8opt::detail {
namespace {

std::string optimizer_text(const std::string& name, const std::vector<std::string>& slots) {
  return fmt::format("{} with slots [{}]", quote(name), printable(fmt::format("{}", fmt::join(slots, ", "))));
}

Config read_config(const Manifest& manifest, const std::string& what) {
  try {
    return ResolvedConfig::from_json(manifest.config).config;
  } catch (const ConfigError& error) {
    fail<CheckpointError>("{} holds settings that this version cannot use: {}", what, error.what());
  }
}

// By name, if it is under the same optimizer: another's rates mean something else.
std::vector<const GroupRecord*> saved_groups(const Manifest& manifest, const Config& config,
                                             const Algorithms& algorithms) {
  std::vector<const GroupRecord*> groups;
  for (int index = 0; index < group_count(config); ++index) {
    const auto found = std::ranges::find(manifest.groups, index == 0 ? "" : config.groups[index - 1].name,
                                         &GroupRecord::name);
    groups.push_back(found != manifest.groups.end() && found->optimizer == algorithms.of(index).name()
                         ? &*found
                         : nullptr);
  }
  return groups;
}

std::set<DType> trained_weight_types(const Manifest& manifest) {
  std::set<DType> types;
  for (const TensorRecord& tensor : manifest.tensors) {
    if (!tensor.frozen) types.insert(tensor.weight_dtype);
  }
  return types;
}

bool used_delayed_scaling(const Manifest& manifest) {
  return std::ranges::any_of(manifest.tensors,
                             [](const TensorRecord& tensor) { return tensor.amax_history.has_value(); });
}

}  // namespace

void require_agreed(const LoadOptions& options, const HostCollectives& world) {
  const std::string terms =
      fmt::format("optimizer_state {}, keep_settings {}, stage {}{}", options.optimizer_state,
                  options.keep_settings, options.stage, options.grow_rows ? ", grow_rows" : "");
  const std::string root_terms = world.broadcast(terms);
  world.together([&] {
    if (terms != root_terms)
      fail("this rank loads with {}, and rank 0 with {}; all ranks must pass the same options", terms,
           root_terms);
    if (options.stage < 0 || options.stage > kMaxSteps)
      fail("LoadOptions::stage is {}; it must be from 0 to 2^52", options.stage);
  });
}

RunLoad::RunLoad(const StepState& state, const Algorithms& algorithms, const std::set<DType>& weight_types,
                 const Manifest& manifest, const LoadOptions& options, const std::string& what)
    : manifest_(manifest),
      algorithms_(algorithms),
      theirs_(read_config(manifest, what)),
      saved_groups_(saved_groups(manifest, state.config(), algorithms)) {
  if (options.stage != 0 && options.stage < theirs_.schedule.stage) {
    fail<CheckpointError>(
        "{} is from stage {} of its run, and LoadOptions::stage asks for the earlier stage {}; pass 0 to go "
        "on with the saved stage",
        what, theirs_.schedule.stage, options.stage);
  }
  starts_stage_ = options.stage > theirs_.schedule.stage;
  keep_settings_ = options.keep_settings || starts_stage_;
  keep_scaler_ = training_type(state.config().recipe, weight_types) !=
                     training_type(theirs_.recipe, trained_weight_types(manifest)) ||
                 asks_for_another_scaler(state.config().loss_scale, theirs_.loss_scale);
  choose_settings(state.config(), options.stage);
  list_changes(state);
}

void RunLoad::require_same_optimizers(const Config& configured, const std::vector<Matching::Pair>& pairs,
                                      const std::string& what) const {
  std::set<std::pair<int, int>> compared;
  for (const auto& [entry, record] : pairs) {
    if (entry->plan < 0 || record->frozen || !compared.emplace(entry->group, record->group).second) continue;
    const Algorithm& algorithm = algorithms_.of(entry->group);
    const GroupRecord& group = manifest_.groups[record->group];
    std::vector<std::string> slots(group.own_slot_count());
    for (std::size_t slot = 0; slot < slots.size(); ++slot) slots[slot] = group.slots[slot].name;
    std::string ours = optimizer_text(algorithm.name(), algorithm.slot_names());
    std::string theirs = optimizer_text(group.optimizer, slots);
    const bool is_same_kind = theirs == ours;
    // The parameter may have changed groups, and its new group may take settings of its own from the
    // checkpoint.
    const GroupSettings built = settings_of_group(configured, entry->group);
    for (const GroupSettings& saved :
         {settings_of_group(theirs_, find_group(theirs_, group.name).value_or(0)),
          settings_of_group(chosen_, entry->group)}) {
      if (keep_settings_ || theirs != ours) break;
      ours += variant_text(built, saved);
      theirs += variant_text(saved, built);
    }
    if (theirs == ours) continue;
    fail<CheckpointError>(
        "{} holds the state of optimizer {}, and this one is {}{}; {}to load the weights alone, turn off "
        "LoadOptions::optimizer_state",
        what, theirs, ours, algorithms_.by_segment().size() > 1 ? " for " + entry->label : "",
        is_same_kind ? "to go on with this one, turn on LoadOptions::keep_settings, and " : "");
  }
}

void RunLoad::choose_settings(const Config& configured, std::int64_t stage) {
  saved_ = with_trajectory_of(configured, theirs_);
  chosen_ = keep_settings_ ? configured : saved_;
  if (!keep_settings_) plan_decay(chosen_.schedule, configured.schedule, manifest_.counts.applied);
  if (keep_scaler_) chosen_.loss_scale = configured.loss_scale;
  if (!used_delayed_scaling(manifest_)) chosen_.delayed_scaling = configured.delayed_scaling;

  // These go with the counters, whichever settings win. An import may have lowered the count.
  const std::int64_t applied = manifest_.counts.applied;
  chosen_.schedule.stage = std::max(stage, theirs_.schedule.stage);
  chosen_.schedule.stage_start = starts_stage_ ? applied : std::min(theirs_.schedule.stage_start, applied);
}

void RunLoad::list_changes(const StepState& state) {
  const auto add = [&](const std::string& name, const auto& saved, const auto& configured, bool saved_wins) {
    changes_.push_back(printable(fmt::format("{}: {} saved, {} configured", name, saved, configured)));
    (saved_wins ? won_by_saved_ : won_by_configured_).push_back(changes_.back());
  };
  const std::vector<SettingChange> taken = compare_settings(chosen_, state.config());
  Config compared = saved_;
  if (!clip_alike(saved_, theirs_)) {
    compared.gradients = theirs_.gradients;
    compared.gradient_clipping = theirs_.gradient_clipping;
    compared.tensor_clipping = theirs_.tensor_clipping;
  }
  for (const SettingChange& change : compare_settings(compared, state.config())) {
    if (change.name.starts_with("schedule.stage")) continue;  // where the run is, which nobody configures
    add(change.name, change.first, change.second,
        std::ranges::count(taken, change.name, &SettingChange::name) != 0);
  }

  // The rates that set_lr has moved.
  const std::vector<GroupState> groups = state.groups();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const GroupRecord* saved = saved_groups_[index];
    const double configured = optimizer_of_group(saved_, static_cast<int>(index)).lr;
    if (saved == nullptr || saved->hyperparameters.lr == configured ||
        saved->hyperparameters.lr == groups[index].base.lr)
      continue;
    add(index == 0 ? "set_lr" : "set_lr of " + quote(saved->name), saved->hyperparameters.lr,
        groups[index].base.lr, !keep_settings_);
  }
}

void RunLoad::run(StepState& state) const {
  if (!keep_settings_) {
    std::vector<GroupState> groups = configured_groups(chosen_);
    for (std::size_t index = 0; index < groups.size(); ++index) {
      if (const GroupRecord* saved = saved_groups_[index]) {
        groups[index].base = groups[index].current = saved->hyperparameters;
      }
    }
    state.write_groups(groups);
  }
  // A new stage has other data, and so norms of another size.
  const SpikeGuardRecord guard =
      starts_stage_ ? SpikeGuardRecord{} : manifest_.spike_guard.value_or(SpikeGuardRecord{});
  state.restore(chosen_, scaler_for(state), manifest_.counts, manifest_.history,
                {guard.mean_norm, guard.steps, guard.skipped_in_a_row});
}

void RunLoad::announce(const std::string& what) const {
  if (starts_stage_) {
    log_info(fmt::format("stage {} starts its schedule after {} applied steps", chosen_.schedule.stage,
                         chosen_.schedule.stage_start));
  }
  const auto warn = [&](std::string_view winner, const std::vector<std::string>& lines) {
    if (lines.empty()) return;
    log_warning(fmt::format("settings differ from those of {}, and the {} ones win: {}", what, winner,
                            fmt::join(lines, "; ")));
  };
  warn("saved", won_by_saved_);
  warn("configured", won_by_configured_);

  const ScheduleConfig& schedule = chosen_.schedule;
  const std::int64_t counted = manifest_.counts.applied - schedule.stage_start;
  const bool ends = schedule.type == ScheduleType::warmup_decay ||
                    schedule.type == ScheduleType::warmup_cosine ||
                    (schedule.type == ScheduleType::warmup_stable_decay && schedule.total_steps != 0);
  if (ends && schedule.total_steps != saved_.schedule.total_steps && counted >= schedule.total_steps) {
    log_warning(fmt::format(
        "the configured schedule ends after {} steps and {} has had {}, so the rate stays at its lowest; "
        "LoadOptions::stage would start the schedule afresh",
        schedule.total_steps, what, counted));
  }
}

// Under other settings, a dynamic scale goes on within their bounds, and any other starts from them.
ScalerState RunLoad::scaler_for(const StepState& state) const {
  if (keep_scaler_) return state.scalars().scaler;
  const LossScaleConfig& settings = chosen_.loss_scale;
  const ScalerRecord& saved = manifest_.scaler;
  ScalerState scaler{saved.scale, saved.override_scale.value_or(0), saved.clean_steps, saved.overflows_left};
  if (!keep_settings_) return scaler;
  if (!settings.dynamic || !saved_.loss_scale.dynamic) {
    return {static_cast<float>(settings.initial), scaler.override_scale, 0, settings.hysteresis};
  }
  scaler.scale = std::clamp(scaler.scale, static_cast<float>(settings.min), static_cast<float>(settings.max));
  scaler.overflows_left = std::min(scaler.overflows_left, settings.hysteresis);
  return scaler;
}

}  // namespace fp8opt::detail
