// Timing on a noisy machine.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace fp8opt::tools {

template <class Work>
double milliseconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// Medians. Each ratio is that of two runs in a row, which met the same machine.
struct PairedTimes {
  double first_ms;
  double second_ms;
  double ratio;
};

template <class First, class Second>
PairedTimes time_in_pairs(const First& first, const Second& second) {
  constexpr int kRounds = 21;
  first();
  second();
  std::vector<double> first_ms;
  std::vector<double> second_ms;
  std::vector<double> ratios;
  for (int round = 0; round < kRounds; ++round) {
    first_ms.push_back(milliseconds(first));
    second_ms.push_back(milliseconds(second));
    ratios.push_back(first_ms.back() / second_ms.back());
  }
  return {median(first_ms), median(second_ms), median(ratios)};
}

}  // namespace fp8opt::tools
