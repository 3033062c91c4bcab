// The library's Runtime, in the terms that fp8opt.torch uses. Parameters and groups go by their numbers.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "python/native/groups.h"
#include "python/native/products.h"
#include "runtime/runtime.h"

namespace fp8opt::python {

// A name, a type, a shape, the whole tensor's shape and the offsets in it, an address and a group.
using Weight = std::tuple<std::string, std::string, Shape, Shape, Shape, std::uintptr_t, std::size_t>;

// An address, and a number of bytes.
using Memory = std::pair<std::uintptr_t, std::int64_t>;

// The applied and the skipped steps; a dynamic scaler's scale, clean steps and overflows left; and the spike
// guard's mean norm, its count of norms and its skips in a row.
using Progress =
    std::tuple<std::int64_t, std::int64_t, std::optional<std::tuple<float, std::int64_t, std::int32_t>>,
               std::optional<std::tuple<double, std::int64_t, std::int32_t>>>;

// Throws ConfigError for a number out of range.
void check_progress(const Progress& progress);

class Core {
 public:
  // `settings` is a configuration. The context's threads and products are left to this class.
  Core(const std::vector<Weight>& weights, const std::vector<Group>& groups, const std::string& settings,
       Context context, std::shared_ptr<PythonProducts> products, std::uintptr_t gomp_parallel);

  detail::Runtime::Call enter() const { return runtime_->enter(); }

  void set_threads(int threads) { threads_ = threads; }
  void move_weights(const std::vector<std::uintptr_t>& addresses);
  void set_grad_type(std::size_t parameter, const std::string& type);

  // A group's values, and where they lie in the backend's memory.
  void set_group(std::size_t group, const Values& values);
  std::vector<Memory> group_memory(std::size_t group) const;
  std::vector<Values> groups() const;

  // An address of 0 is no gradient. A graph has to hold every address, so then `resend` sets those that have
  // not changed too.
  void step(const std::vector<std::uintptr_t>& gradients, bool resend);

  // Held and released gradients. A step is open from its first one on.
  void take_grad(std::size_t parameter, std::uintptr_t gradient);
  bool has_taken(std::size_t parameter) const;
  // Says "none" for each parameter, until all have had as many as any has, and at least one.
  void fill_in_missing();
  void step_with_taken();

  // The storage of the master and of each slot, and what it keeps apart from the weight: codes or
  // remainders, and scales.
  std::vector<std::tuple<std::string, Memory, Memory>> arrays(std::size_t parameter) const;
  // None unless the weights are averaged. A restart sets it to the master.
  std::optional<Memory> average(std::size_t parameter) const;
  void restart_average(std::size_t parameter) { enter()->store.restart_average(entry(parameter)); }
  // Those of its ParameterState's numbers that outlast a step.
  Memory number(std::size_t parameter, const std::string& name) const;
  bool feeds_back(std::size_t parameter) const { return plan(parameter).policy.feeds_back_error; }
  std::pair<std::int64_t, std::int64_t> owned(std::size_t parameter) const;

  // A float for each owned element. Packed moments get an offset that suits the count of updates, unless
  // they have one.
  void write_master(std::size_t parameter, std::span<const float> values);
  void write_slots(std::size_t parameter, const std::vector<std::span<const float>>& slots);

  Progress progress() const;
  void restore(const Progress& progress);

 private:
  const detail::Entry& entry(std::size_t parameter) const { return runtime_->table.entries().at(parameter); }
  const detail::ParameterPlan& plan(std::size_t parameter) const {
    return runtime_->store.plans().at(entry(parameter).plan);
  }
  std::vector<std::size_t> copies_of(std::size_t group) const;
  void throw_postponed() const;
  void require_owned(std::size_t parameter, std::span<const float> values) const;

  int threads_ = 1;
  std::size_t group_count_;
  std::size_t first_group_ = 0;               // as set_groups returns it
  std::shared_ptr<PythonProducts> products_;  // null without Muon
  std::unique_ptr<detail::Runtime> runtime_;
  std::vector<TensorView> gradients_;  // as the runtime has them
  std::vector<DType> grad_types_;
};

}  // namespace fp8opt::python
