// How the enumerations of a Config are spelt in files and messages.
#pragma once

#include "base/spelling.h"
#include "fp8opt/config.h"
#include "optimizer/state_layout.h"
#include "runtime/recipes/names.h"

namespace fp8opt::detail {

inline constexpr EnumNames<OptimizerType, 6> kOptimizerNames{
    {"adamw", "adam", "sgd", "lion", "adagrad", "muon"}};
inline constexpr EnumNames<ScheduleType, 7> kScheduleNames{{"constant", "warmup", "warmup_decay",
                                                            "warmup_cosine", "one_cycle", "range_test",
                                                            "warmup_stable_decay"}};
inline constexpr EnumNames<DecayShape, 3> kDecayShapeNames{{"linear", "cosine", "root"}};
inline constexpr EnumNames<MuonScaling, 4> kMuonScalingNames{
    {"shape", "match_adamw", "spectral", "unit_rms"}};
inline constexpr EnumNames<MuonCoefficients, 4> kMuonCoefficientNames{
    {"simple", "quintic", "polar_express", "deepseek_v4"}};
inline constexpr EnumNames<GradientMode, 3> kGradientModeNames{{"borrowed", "held", "released"}};

// Config::validate names a list that is too long, and a group's setting, with these.
inline constexpr std::string_view kLengthOf = "the length of ";
inline std::string of_group(const ParameterGroup& group) { return " of group " + excerpt(group.name); }

// DeepSpeed has no class for the first or the last.
inline constexpr EnumNames<ScheduleType, 7> kDeepSpeedScheduleNames{
    {"", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest", ""}};

}  // namespace fp8opt::detail
