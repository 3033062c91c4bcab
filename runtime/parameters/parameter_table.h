// The caller's parameters, checked, with tied ones merged.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/parameter.h"
#include "optimizer/algorithms.h"
#include "optimizer/groups.h"
#include "tensor/device.h"

namespace fp8opt::detail {

inline constexpr std::size_t kMaxNameBytes = 1024;

// Whether construction reads the weights, or leaves the masters for a load to fill.
enum class Start : std::uint8_t { from_weights, empty };

struct Entry {
  Parameter parameter;               // as first registered, but with the group that it is in
  std::vector<std::string> aliases;  // the other names of a tied weight
  std::string label;                 // "parameter 'name'", for messages

  TensorRef weight;
  TensorRef transposed;
  TensorRef grad;                   // at construction, if gradients are borrowed
  TensorRef initial;                // valid during construction only
  std::optional<DType> grad_dtype;  // of Parameter::grad, in any mode
  Placement placement;
  std::int64_t whole_size = 0;
  int group = 0;

  int index = 0;  // in ParameterTable::entries
  int plan = -1;  // in ParameterTable::trained, and so in every array of plans; -1 if frozen

  const std::vector<std::int64_t>& whole_shape() const {
    return parameter.place.whole_shape.empty() ? parameter.shape : parameter.place.whole_shape;
  }
};

class ParameterTable {
 public:
  using Addresses = std::map<std::size_t, void*>;  // of weights, by Entry::index

  // Throws ArgumentError for the first parameter that cannot be used.
  ParameterTable(const std::vector<Parameter>& parameters, const Config& config, const Algorithms& algorithms,
                 Device& device);
  ParameterTable(ParameterTable&&) = default;  // a copy would point at the original's entries

  const std::vector<Entry>& entries() const { return entries_; }
  // Those of one segment stand together, in the order in which they were given.
  const std::vector<const Entry*>& trained() const { return trained_; }

  // The plans of each of Algorithms::by_segment.
  const std::vector<Range>& segments() const { return segments_; }

  // By any of its names. With no expert given, a name that only one parameter has is enough.
  const Entry& at(const std::string& name, std::int64_t expert) const;

  // Checks a new gradient of the entry.
  TensorRef gradient_ref(const Entry& entry, const TensorView& grad, Device& device) const;

  // Checks the entry's weight as it is described anew, which may differ in its address alone.
  static TensorRef weight_ref(const Entry& entry, const Parameter& described, Device& device);

  // If weights would overlap, it throws and changes nothing.
  void move_weights(const Addresses& addresses);

 private:
  struct Region {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::size_t entry;
    const char* part;
  };

  void add(const Parameter& parameter, const Config& config, Device& device,
           std::map<const void*, std::size_t>& entry_of_weight);
  void check_overlaps();
  void require_disjoint(const std::vector<Region>& sorted) const;
  void require_unwritten(const Entry& entry, const TensorRef& tensor, std::string_view part) const;

  std::vector<Entry> entries_;
  std::vector<const Entry*> trained_;
  std::vector<Range> segments_;
  std::map<std::string, std::map<std::int64_t, std::size_t>> index_;  // by name, then by expert
  std::vector<Region> written_;                                       // sorted and disjoint
};

}  // namespace fp8opt::detail
