#include "base/spelling.h"
#include "fp8opt/throughput.h"

namespace fp8opt {
namespace {

// Brands, memory sizes and the default form factor, none of which changes the peak.
bool is_noise(std::string_view word, std::string_view next) {
  const bool is_size =
      word.ends_with("gb") || (next == "gb" && word.find_first_not_of("0123456789") == word.npos);
  return is_size || word.starts_with("sxm") || word.starts_with("hbm") ||
         detail::contains({"nvidia", "tesla", "geforce", "hgx"}, word);
}

// All other words have to match, so that an "H200 NVL" or a MIG slice is unknown rather than overrated.
std::string model_of(const std::string& name) {
  const std::string lower = detail::lower_case(name);
  const detail::Words words = detail::split(lower, " -_()");
  std::string model;
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (!is_noise(words[i], i + 1 < words.size() ? words[i + 1] : "")) model += words[i];
  }
  return model;
}

}  // namespace

std::vector<Gpu> Gpu::built_in() {
  // clang-format off
  return {
      // name        cc   fp32  tf32   fp16   bf16   fp8     fp4
      {"V100 SXM2",  70,  15.7, 0,     125,   0,     0,      0},
      {"A100 SXM",   80,  19.5, 156,   312,   312,   0,      0},
      {"A100 PCIe",  80,  19.5, 156,   312,   312,   0,      0},
      {"A10",        86,  31.2, 62.5,  125,   125,   0,      0},
      {"A10G",       86,  35,   35,    70,    70,    0,      0},
      {"L40S",       89,  91.6, 183,   362,   362,   733,    0},
      {"RTX 4090",   89,  82.6, 82.6,  165.2, 165.2, 330.3,  0},
      {"H100 SXM",   90,  67,   494.5, 989.5, 989.5, 1979,   0},
      {"H100 PCIe",  90,  51,   378,   756,   756,   1513,   0},
      {"H100 NVL",   90,  60,   417.5, 835.5, 835.5, 1670.5, 0},
      {"H200 SXM",   90,  67,   494.5, 989.5, 989.5, 1979,   0},
      {"B200",       100, 80,   1125,  2250,  2250,  4500,   9000},
      {"GB200",      100, 80,   1250,  2500,  2500,  5000,   10000},
  };
  // clang-format on
}

std::optional<Gpu> Gpu::named(const std::string& name, const std::vector<Gpu>& own) {
  std::vector<Gpu> gpus = built_in();
  gpus.insert(gpus.begin(), own.begin(), own.end());
  const std::string model = model_of(name);
  for (const Gpu& gpu : gpus) {
    if (gpu.name == name || (!model.empty() && model_of(gpu.name) == model)) return gpu;
  }
  return std::nullopt;
}

std::optional<double> Gpu::peak(DType dtype) const {
  double tera = 0;
  switch (dtype) {
    case DType::f32: tera = fp32; break;
    case DType::f16: tera = fp16; break;
    case DType::bf16: tera = bf16; break;
    case DType::e4m3:
    case DType::e5m2: tera = fp8; break;
    case DType::e2m1: tera = fp4; break;
    default: break;
  }
  return tera > 0 ? std::optional(tera * 1e12) : std::nullopt;
}

}  // namespace fp8opt
