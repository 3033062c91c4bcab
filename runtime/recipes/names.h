// How the enumerations of a Recipe are spelt in files and messages.
#pragma once

#include "base/enum_names.h"
#include "fp8opt/recipe.h"

namespace fp8opt::detail {

inline constexpr EnumNames<Fp8Format, 3> kFp8FormatNames{{"e4m3", "hybrid", "hif8"}};
inline constexpr EnumNames<Fp8Scaling, 5> kFp8ScalingNames{
    {"tensorwise", "delayed", "blockwise", "mxfp8", "power_of_two"}};

}  // namespace fp8opt::detail
