#pragma once

#include <cstdint>
#include <fstream>
#include <string>

namespace fp8opt::tools {

// "VmRSS:" is the resident size now, and "VmHWM:" its peak.
inline std::int64_t process_bytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  std::int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == key) status >> kibibytes;
  }
  return kibibytes * 1024;
}

}  // namespace fp8opt::tools
