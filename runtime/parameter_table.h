// The caller's parameters, checked, with tied ones merged.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/parameter.h"
#include "tensor/device.h"

namespace fp8opt::detail {

inline constexpr std::size_t kMaxNameBytes = 1024;

struct Entry {
  Parameter parameter;               // as first registered
  std::vector<std::string> aliases;  // the other names of a tied weight
  std::string label;                 // "parameter 'name'", for messages

  TensorRef weight;
  TensorRef transposed;
  TensorRef grad;     // at construction
  TensorRef initial;  // valid during construction only
  Placement placement;
  std::int64_t whole_size = 0;
  int group = 0;

  int plan = -1;         // its index in Runtime::plans; -1 if frozen
  std::uint32_t id = 0;  // its index in Runtime::tensor_names

  const std::vector<std::int64_t>& whole_shape() const {
    return parameter.place.whole_shape.empty() ? parameter.shape : parameter.place.whole_shape;
  }
};

// 0 for the unnamed group, then those of Config::groups. Throws ArgumentError, starting with `what`.
int group_index(const Config& config, const std::string& name, std::string_view what);

class ParameterTable {
 public:
  // Throws ArgumentError for the first parameter that cannot be used.
  ParameterTable(const std::vector<Parameter>& parameters, const Config& config, Device& device);

  // By any of its names. With no expert given, a name that only one parameter has is enough.
  const Entry& at(const std::string& name, std::int64_t expert) const;

  // Checks a new gradient of the entry.
  TensorRef gradient_ref(const Entry& entry, const TensorView& grad, Device& device) const;

  // Checks the entry's weight as it is described anew, which may differ in its address alone.
  static TensorRef weight_ref(const Entry& entry, const Parameter& described, Device& device);

  // Takes new addresses, by the entry's index. If weights would overlap, it throws and changes nothing.
  void move_weights(const std::map<std::size_t, void*>& addresses);

  std::vector<Entry> entries;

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

  std::map<std::string, std::map<std::int64_t, std::size_t>> index_;  // by name, then by expert
  std::vector<Region> written_;                                       // sorted and disjoint
};

}  // namespace fp8opt::detail
