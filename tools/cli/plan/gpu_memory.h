// How much memory the GPUs of Gpu::built_in have.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace fp8opt::cli {

// In bytes, by a name that Gpu::named knows. Of a GPU that is sold in two sizes it is the larger, unless the
// name says otherwise, as "A100-SXM4-40GB" does.
std::optional<std::int64_t> memory_of_gpu(const std::string& name);

}  // namespace fp8opt::cli
