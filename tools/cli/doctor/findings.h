// The signs of trouble that `fp8opt doctor` knows. Each threshold stands beside its rule.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/doctor/run.h"

namespace fp8opt::cli {

enum class Severity : std::uint8_t { critical, serious, warning };

struct Finding {
  Severity severity;
  std::string id;
  std::string title;
  std::string evidence;
  std::string advice;
  std::vector<std::string> tensors{};
  std::optional<std::int64_t> since_step{};
  bool harmed_weights = false;  // so the run should go back to before that step
};

struct Diagnosis {
  std::vector<Finding> causes;    // each is mended by its own advice
  std::vector<Finding> symptoms;  // a cause that has harmed the weights would explain them
  std::vector<std::string> notices;

  bool has_harm() const { return std::ranges::any_of(causes, &Finding::harmed_weights); }
};

// In this order, since each asks what the earlier ones have found.
void examine_settings(const ExaminedRun& run, Diagnosis& diagnosis);
void examine_rate(const ExaminedRun& run, Diagnosis& diagnosis);
void examine_skips(const ExaminedRun& run, Diagnosis& diagnosis);
void examine_norms(const ExaminedRun& run, Diagnosis& diagnosis);
void examine_state(const ExaminedRun& run, Diagnosis& diagnosis);

inline bool add_to(std::vector<Finding>& findings, std::optional<Finding> finding) {
  if (finding) findings.push_back(*finding);
  return finding.has_value();
}

// A stride is the share of a matrix's size by which a usual update at the peak rate moves it. Healthy runs
// take up to a few hundredths.
inline constexpr double kLargeStride = 0.12;
inline constexpr double kAdvisedStride = 0.01;

// Before this many updates, the moments and the sizes of the weights say little.
inline constexpr std::int64_t kFewestUpdates = 20;

}  // namespace fp8opt::cli
