// Which settings a checkpoint brings with it, and how two configurations differ.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "optimizer/groups.h"

namespace fp8opt::detail {

struct SettingChange {
  std::string name;
  std::string first;  // as JSON
  std::string second;
};

// The settings that differ and have an effect in either.
std::vector<SettingChange> compare_settings(Config first, Config second);

// The type that a run computes in: the one that its recipe names, or else that of its 16-bit weights.
DType training_type(const Recipe& recipe, const std::set<DType>& weight_types);

// Whether one scale is static and the other dynamic. A configuration that does not scale has chosen neither.
bool asks_for_another_scaler(const LossScaleConfig& configured, const LossScaleConfig& saved);

// `configured`, with everything that shapes the trajectory taken from `saved`.
Config with_trajectory_of(Config configured, const Config& saved);

// Those of a group's settings that a step is built for, and that a load therefore cannot take over like a
// rate, as far as they differ in `other`. It continues a sentence.
std::string variant_text(GroupSettings own, GroupSettings other);

// Gives a warmup_stable_decay schedule without an end the configured one, if any. A decay that would have
// begun before these applied steps begins now, so that the rate does not jump.
void plan_decay(ScheduleConfig& saved, const ScheduleConfig& configured, std::int64_t applied);

// Released gradients are clipped in another way than the others.
bool clip_alike(const Config& first, const Config& second);

}  // namespace fp8opt::detail
