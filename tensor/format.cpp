#include "fp8opt/detail/tensor/format.h"

#include "base/enum_names.h"

namespace fp8opt::detail {
namespace {

constexpr EnumNames<DType, kDTypeCount> kDTypes{
    {"f32", "f16", "bf16", "e4m3", "e5m2", "e2m1", "hif8", "ue5m3", "i16"}};
static_assert(!kDTypes.names.back().empty(), "name the new DType");
constexpr EnumNames<Scaling, 9> kScalings{{"tensor_pow2", "tensor", "delayed", "block_1x128", "block_128x128",
                                           "mxfp8", "nvfp4_1x16", "nvfp4_16x16", "flat_128"}};

}  // namespace

std::string_view name_of(DType dtype) { return kDTypes.name(dtype); }
std::string_view name_of(Scaling scaling) { return kScalings.name(scaling); }
std::optional<DType> dtype_named(std::string_view name) { return kDTypes.find(name); }
std::optional<Scaling> scaling_named(std::string_view name) { return kScalings.find(name); }

}  // namespace fp8opt::detail
