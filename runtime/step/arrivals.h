// Counts the gradients that take_grad gets in a step, to find the forgotten and the repeated.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/parameters/parameter_table.h"

namespace fp8opt::detail {

// Every dense parameter needs one for each micro-batch, and an expert at most that. An empty one counts.
// A tied weight may get one under each of its names. Errors are ArgumentError, and change nothing.
class Arrivals {
 public:
  Arrivals(const ParameterTable& table, const Config& config);

  // Returns the name's place among the entry's. Throws if the step has no room for the gradient. A held one
  // that a graph captures may come any number of times.
  std::size_t count(const Entry& entry, const std::string& name, bool has_values, bool is_captured);
  void clear();

  // Null between steps.
  const Entry* first() const { return first_; }
  std::int64_t count_of(const Entry& entry, std::size_t name) const {
    return tallies_[entry.plan].by_name[name];
  }
  // The most that a dense parameter has had, and at least 1.
  std::int64_t micro_batches() const { return micro_batches_; }

  void require_none_repeated() const;
  // The dense parameters with fewer than most have.
  std::vector<const Entry*> forgotten() const;
  [[noreturn]] void throw_forgotten(const std::vector<const Entry*>& entries) const;
  void require_complete() const;

 private:
  struct Tally {
    std::vector<std::int64_t> by_name;
    std::int64_t most = 0;
    bool had_values = false;
  };

  // The commonest count of the dense parameters that have any, or else 0.
  std::int64_t usual() const;

  const ParameterTable& table_;
  bool releases_;
  std::optional<std::int64_t> limit_;
  std::vector<Tally> tallies_;  // by plan
  const Entry* first_ = nullptr;
  std::int64_t micro_batches_ = 1;
  bool graph_may_bring_them_ = false;
};

}  // namespace fp8opt::detail
