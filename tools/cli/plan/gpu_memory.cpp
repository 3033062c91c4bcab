#include "tools/cli/plan/gpu_memory.h"

#include <algorithm>
#include <map>

#include "base/spelling.h"
#include "fp8opt/throughput.h"

namespace fp8opt::cli {
namespace {

// The number before the last "GB".
std::optional<std::int64_t> stated_gigabytes(const std::string& name) {
  const std::string lower = detail::lower_case(name);
  const detail::Words words = detail::split(lower, " -_()");
  for (std::size_t i = words.size(); i-- > 1;) {
    if (!words[i].ends_with("gb")) continue;
    return detail::parse_count(words[i] == "gb" ? words[i - 1] : words[i].substr(0, words[i].size() - 2));
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::int64_t> memory_of_gpu(const std::string& name) {
  // The totals that nvidia-smi prints, which are often less than the size on the box.
  const std::map<std::string, std::int64_t> mebibytes{
      {"V100 SXM2", 32768}, {"A100 SXM", 81920}, {"A100 PCIe", 81920}, {"A10", 23028},
      {"A10G", 23028},      {"L40S", 46068},     {"RTX 4090", 24564},  {"H100 SXM", 81559},
      {"H100 PCIe", 81559}, {"H100 NVL", 95830}, {"H200 SXM", 143771}, {"B200", 183359},
      {"GB200", 189471}};
  const std::optional<Gpu> gpu = Gpu::named(name);
  const auto known = gpu ? mebibytes.find(gpu->name) : mebibytes.end();
  if (known == mebibytes.end()) return std::nullopt;
  const std::optional<std::int64_t> stated = stated_gigabytes(name);
  return (stated && *stated <= known->second / 1024 ? *stated * 1024 : known->second) << 20;
}

}  // namespace fp8opt::cli
