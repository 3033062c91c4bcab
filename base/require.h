// Range checks whose errors name the setting and its value. A NaN fails every one.
#pragma once

#include <cfloat>
#include <cstdint>
#include <string_view>

#include "base/text.h"

namespace fp8opt::detail {

// A ConfigError about one field of Config, so that the reader can add where the value came from.
class SettingError : public ConfigError {
 public:
  SettingError(std::string_view setting, const std::string& message)
      : ConfigError(message), setting_length_(setting.size()) {}

  // The message starts with it.
  std::string_view setting() const { return {what(), setting_length_}; }

 private:
  std::size_t setting_length_;
};

template <class Value>
void require(bool holds, std::string_view setting, const Value& value, std::string_view expected) {
  if (!holds) throw SettingError(setting, fmt::format("{} is {}, but must be {}", setting, value, expected));
}

// The passes compute in fp32, so a setting has to fit a float.
inline void require_not_negative(std::string_view setting, double value) {
  require(value >= 0 && value <= FLT_MAX, setting, value, "finite and not negative");
}

inline void require_positive(std::string_view setting, double value) {
  require(value >= FLT_MIN && value <= FLT_MAX, setting, value, "positive and within the range of fp32");
}

inline void require_below_one(std::string_view setting, double value) {
  require(value >= 0 && value < 1, setting, value, "in [0, 1)");
}

inline void require_between(std::string_view setting, std::int64_t value, std::int64_t low,
                            std::int64_t high) {
  if (value < low || value > high) require(false, setting, value, fmt::format("from {} to {}", low, high));
}

// Step counts stay exact as doubles, and their sums cannot overflow.
inline constexpr std::int64_t kMaxSteps = std::int64_t{1} << 52;

inline void require_steps(std::string_view setting, std::int64_t value, std::int64_t low) {
  if (value < low) require(false, setting, value, fmt::format("at least {}", low));
  require(value <= kMaxSteps, setting, value, "at most 2^52");
}

}  // namespace fp8opt::detail
