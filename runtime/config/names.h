// How the enumerations of a Config are spelt in files and messages.
#pragma once

#include "base/enum_names.h"
#include "fp8opt/config.h"

namespace fp8opt::detail {

inline constexpr EnumNames<OptimizerType, 5> kOptimizerNames{{"adamw", "adam", "sgd", "lion", "adagrad"}};
inline constexpr EnumNames<ScheduleType, 6> kScheduleNames{
    {"constant", "warmup", "warmup_decay", "warmup_cosine", "one_cycle", "range_test"}};
inline constexpr EnumNames<StatePrecision, 4> kStateNames{{"fp32", "fp8", "lean", "minimal"}};
inline constexpr EnumNames<Fp8Format, 3> kFp8FormatNames{{"e4m3", "hybrid", "hif8"}};
inline constexpr EnumNames<Fp8Scaling, 5> kFp8ScalingNames{
    {"tensorwise", "delayed", "blockwise", "mxfp8", "power_of_two"}};

// DeepSpeed has no class for a constant rate.
inline constexpr EnumNames<ScheduleType, 6> kDeepSpeedScheduleNames{
    {"", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest"}};

}  // namespace fp8opt::detail
