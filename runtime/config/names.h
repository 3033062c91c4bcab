// How the enumerations of a Config are spelt in files and messages.
#pragma once

#include "fp8opt/config.h"
#include "optimizer/state_layout.h"
#include "runtime/recipes/names.h"

namespace fp8opt::detail {

inline constexpr EnumNames<OptimizerType, 5> kOptimizerNames{{"adamw", "adam", "sgd", "lion", "adagrad"}};
inline constexpr EnumNames<ScheduleType, 6> kScheduleNames{
    {"constant", "warmup", "warmup_decay", "warmup_cosine", "one_cycle", "range_test"}};
inline constexpr EnumNames<GradientMode, 3> kGradientModeNames{{"borrowed", "held", "released"}};

// DeepSpeed has no class for a constant rate.
inline constexpr EnumNames<ScheduleType, 6> kDeepSpeedScheduleNames{
    {"", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest"}};

}  // namespace fp8opt::detail
