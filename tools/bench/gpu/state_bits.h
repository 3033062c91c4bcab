#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "fp8opt/fp8_optimizer.h"

namespace fp8opt::tools {

// The bits of a parameter's master and of its slots, which are Adam's unless others are named.
inline std::vector<std::uint32_t> state_of(const FP8Optimizer& optimizer, const std::string& name,
                                           const std::vector<std::string>& slots = {"m", "v"}) {
  std::vector<std::uint32_t> bits;
  const auto append = [&](const std::vector<float>& values) {
    for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
  };
  append(optimizer.read_master(name));
  for (const std::string& slot : slots) append(optimizer.read_slot(name, slot));
  return bits;
}

}  // namespace fp8opt::tools
