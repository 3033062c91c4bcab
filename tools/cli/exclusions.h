#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/spelling.h"
#include "base/text.h"

namespace fp8opt::cli {

// A misspelt --exclude would quietly quantize what was meant to stay. Each tensor has a `name`.
template <class Tensor>
void require_exclusions_match(const std::vector<std::string>& excluded, const std::vector<Tensor>& tensors) {
  for (const std::string& module : excluded) {
    const auto is_inside = [&](const Tensor& tensor) { return detail::is_in_module(tensor.name, module); };
    if (std::ranges::any_of(tensors, is_inside)) continue;
    detail::fail("--exclude {} matches no tensor; give whole parts of a name, such as mlp.gate",
                 detail::quote(module));
  }
}

}  // namespace fp8opt::cli
