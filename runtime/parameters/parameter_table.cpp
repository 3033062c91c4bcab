#include "runtime/parameters/parameter_table.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/format/manifest.h"
#include "comm/layout/declaration.h"

namespace fp8opt::detail {
namespace {

std::string parameter_label(const std::string& name, std::int64_t expert) {
  return "parameter " + tensor_text(name, expert);
}

TensorRef usable(const TensorRef& tensor, Device& device, std::string_view what) {
  if (tensor.size() != 0) device.check_pointers(tensor, what);
  return tensor;
}

TensorRef checked_ref(const TensorView& view, const std::vector<std::int64_t>& shape, Device& device,
                      std::string_view what) {
  return usable(make_ref(view, shape, what), device, what);
}

void check_name(const Parameter& parameter) {
  if (parameter.name.empty()) fail("a parameter of shape {} has no name", shape_text(parameter.shape));
  if (parameter.name.size() > kMaxNameBytes) {
    fail("the name that starts {} has {} bytes; the limit is {}", quote(parameter.name.substr(0, 40)),
         parameter.name.size(), kMaxNameBytes);
  }
  if (printable(parameter.name) != parameter.name) {
    fail("the name {} holds control characters or is not UTF-8", quote(parameter.name));
  }
  if (parameter.expert < -1)
    fail("{}: expert is {}; it must be the expert's index in the whole model, or -1 for a dense parameter",
         parameter_label(parameter.name, -1), parameter.expert);
}

void check_weight(const TensorRef& weight, const std::string& what) {
  if (weight.size() == 0) return;
  if (weight.empty()) fail("{} is null", what);
  if (!is_among(weight.storage(), kCommonStorages | kRecipeStorages)) {
    fail("{}: {} with {} scaling is a format of optimizer state, which a weight cannot have", what,
         name_of(weight.dtype), name_of(weight.scaling));
  }
  if (format_of(weight.dtype).bits < 16 && !has_blocks(weight.scaling) && weight.scale_inv == nullptr) {
    fail(
        "{} is {} and needs a scale_inv for the library to write: the address of a float that turns the "
        "weight's codes into values",
        what, name_of(weight.dtype));
  }
}

Entry make_entry(const Parameter& parameter, const Config& config, Device& device) {
  check_name(parameter);
  Entry entry{parameter, {}, parameter_label(parameter.name, parameter.expert)};
  const std::string& label = entry.label;
  const std::int64_t size = element_count(parameter.shape, label);
  entry.weight = checked_ref(parameter.weight, parameter.shape, device, label + ": weight");
  check_weight(entry.weight, label + ": weight");
  if (!parameter.transposed.empty()) {
    const std::string what = label + ": transposed";
    entry.transposed = usable(
        make_transposed_ref(parameter.transposed, parameter.weight, parameter.shape, what), device, what);
  }
  if (!parameter.grad.empty()) entry.grad_dtype = parameter.grad.dtype;
  if (config.gradients == GradientMode::borrowed) {
    entry.grad = checked_ref(parameter.grad, parameter.shape, device, label + ": grad");
  }
  entry.initial = checked_ref(parameter.initial, parameter.shape, device, label + ": initial");
  entry.placement = make_placement(parameter.shape, parameter.place, label);
  entry.whole_size =
      parameter.place.whole_shape.empty() ? size : element_count(parameter.place.whole_shape, label);
  entry.group = group_index(config, parameter.group, label);
  return entry;
}

bool same_memory(const TensorRef& a, const TensorRef& b) {
  return a.data == b.data && a.dtype == b.dtype && a.size() == b.size() && a.scale_inv == b.scale_inv &&
         a.scaling == b.scaling && a.block_scales == b.block_scales;
}

void tie(Entry& first, const Entry& second) {
  const auto require = [&](bool agree, std::string_view difference) {
    if (!agree) fail("{} and {} share their weight, but differ in {}", first.label, second.label, difference);
  };
  const auto merge = [&](TensorRef& kept, const TensorRef& other, std::string_view part) {
    require(kept.empty() || other.empty() || same_memory(kept, other), part);
    if (!kept.empty() || other.empty()) return;
    require(first.weight.cols == second.weight.cols || !has_blocks(other.scaling), "shape");
    kept = other;
  };
  require(same_memory(first.weight, second.weight), "its format or scales");
  require(first.group == second.group, "group");
  require(first.parameter.frozen == second.parameter.frozen, "being frozen");
  require(first.parameter.expert == second.parameter.expert, "expert");
  merge(first.grad, second.grad, "grad; add both gradients into one buffer");
  merge(first.transposed, second.transposed, "transposed");
  if (!first.grad_dtype) first.grad_dtype = second.grad_dtype;
  if (first.initial.empty()) first.initial = second.initial;
  first.aliases.push_back(second.parameter.name);
}

// Any of a tied weight's names may choose it.
void join_group(Entry& entry, const Config& config) {
  std::vector<std::string> names = entry.aliases;
  names.push_back(entry.parameter.name);
  entry.group = choose_group(config, entry.group, names, entry.whole_shape());
  if (entry.group != 0) entry.parameter.group = config.groups[entry.group - 1].name;
}

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

ParameterTable::ParameterTable(const std::vector<Parameter>& parameters, const Config& config,
                               const Algorithms& algorithms, Device& device) {
  require_within_limits(std::ssize(parameters), 0);
  std::map<const void*, std::size_t> entry_of_weight;
  entries_.reserve(parameters.size());
  for (const Parameter& parameter : parameters) add(parameter, config, device, entry_of_weight);
  check_overlaps();

  std::vector<std::vector<Entry*>> by_segment(algorithms.by_segment().size());
  for (Entry& entry : entries_) {
    entry.index = static_cast<int>(&entry - entries_.data());
    join_group(entry, config);
    if (!entry.parameter.frozen) by_segment[algorithms.segment_of(entry.group)].push_back(&entry);
  }
  for (const std::vector<Entry*>& members : by_segment) {
    segments_.push_back({std::ssize(trained_), std::ssize(trained_) + std::ssize(members)});
    for (Entry* entry : members) {
      entry->plan = static_cast<int>(trained_.size());
      trained_.push_back(entry);
    }
  }
}

void ParameterTable::add(const Parameter& parameter, const Config& config, Device& device,
                         std::map<const void*, std::size_t>& entry_of_weight) {
  Entry entry = make_entry(parameter, config, device);
  std::size_t index = entries_.size();
  if (entry.weight.size() != 0) {
    const std::size_t earlier = entry_of_weight.try_emplace(entry.weight.data, index).first->second;
    if (earlier != index && entries_[earlier].weight.size() == entry.weight.size()) index = earlier;
  }
  if (!index_[parameter.name].try_emplace(parameter.expert, index).second)
    fail("{} is given twice; each parameter needs a name of its own, or its own Parameter::expert",
         entry.label);
  if (index == entries_.size()) {
    entries_.push_back(std::move(entry));
  } else {
    tie(entries_[index], entry);
  }
}

void ParameterTable::check_overlaps() {
  const auto add_region = [](std::vector<Region>& regions, const void* start, std::int64_t bytes,
                             std::size_t entry, const char* part) {
    if (start != nullptr && bytes != 0)
      regions.push_back({address(start), address(start) + bytes, entry, part});
  };
  const auto add_written = [&](const TensorRef& tensor, std::size_t entry, const char* part) {
    if (tensor.size() == 0) return;
    add_region(written_, tensor.data, code_bytes(tensor.dtype, tensor.size()), entry, part);
    add_region(written_, tensor.block_scales, block_scale_bytes(tensor.scaling, tensor.rows, tensor.cols),
               entry, "block_scales");
    // A wide weight's scale_inv is always 1, so several may share one.
    if (format_of(tensor.dtype).bits < 16)
      add_region(written_, tensor.scale_inv, sizeof(float), entry, "scale_inv");
  };
  std::vector<Region> grads;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    add_written(entry.weight, index, "weight");
    add_written(entry.transposed, index, "transposed");
    if (entry.parameter.frozen) continue;
    add_region(grads, entry.grad.data, code_bytes(entry.grad.dtype, entry.grad.size()), index, "grad");
  }
  for (std::vector<Region>* regions : {&written_, &grads}) {
    std::ranges::stable_sort(*regions, {}, &Region::begin);
    require_disjoint(*regions);
  }
  for (const Entry& entry : entries_) {
    require_unwritten(entry, entry.grad, "grad");
    if (!same_memory(entry.initial, entry.weight)) require_unwritten(entry, entry.initial, "initial");
  }
}

void ParameterTable::require_disjoint(const std::vector<Region>& sorted) const {
  for (std::size_t i = 1; i < sorted.size(); ++i) {
    const Region& before = sorted[i - 1];
    const Region& region = sorted[i];
    if (region.begin >= before.end) continue;
    fail("the {} of {} overlaps the {} of {} by {} bytes", region.part, entries_[region.entry].label,
         before.part, entries_[before.entry].label, std::min(before.end, region.end) - region.begin);
  }
}

void ParameterTable::require_unwritten(const Entry& entry, const TensorRef& tensor,
                                       std::string_view part) const {
  if (tensor.empty() || tensor.size() == 0) return;
  const auto region = std::ranges::upper_bound(written_, address(tensor.data), {}, &Region::end);
  if (region == written_.end()) return;
  if (region->begin < address(tensor.data) + code_bytes(tensor.dtype, tensor.size())) {
    fail("the {} of {} overlaps the {} of {}", part, entry.label, region->part,
         entries_[region->entry].label);
  }
}

const Entry& ParameterTable::at(const std::string& name, std::int64_t expert) const {
  const auto named = index_.find(name);
  if (named == index_.end()) fail("there is no {}", parameter_label(name, -1));
  const std::map<std::int64_t, std::size_t>& experts = named->second;
  const auto found = expert == -1 && experts.size() == 1 ? experts.begin() : experts.find(expert);
  if (found != experts.end()) return entries_[found->second];
  if (expert == -1)
    fail("{} experts have a {}; say which by passing the expert's index", experts.size(),
         parameter_label(name, -1));
  fail("there is no {}", parameter_label(name, expert));
}

TensorRef ParameterTable::gradient_ref(const Entry& entry, const TensorView& grad, Device& device) const {
  const TensorRef tensor = checked_ref(grad, entry.parameter.shape, device, entry.label);
  require_unwritten(entry, tensor, "grad");
  return tensor;
}

TensorRef ParameterTable::weight_ref(const Entry& entry, const Parameter& described, Device& device) {
  const std::string what = entry.label + ": weight";
  const TensorRef weight = checked_ref(described.weight, described.shape, device, what);
  check_weight(weight, what);
  // The other names of a tied weight may see it in another shape.
  const bool same_shape = described.name == entry.parameter.name ? described.shape == entry.parameter.shape
                                                                 : weight.size() == entry.weight.size();
  if (!same_shape || weight.dtype != entry.weight.dtype) {
    fail("{} is {} {}, but was {} {} when the optimizer was made", what, name_of(weight.dtype),
         shape_text(described.shape), name_of(entry.weight.dtype), shape_text(entry.parameter.shape));
  }
  TensorRef in_place = weight;
  in_place.data = entry.weight.data;
  if (weight.size() != 0 && !same_memory(in_place, entry.weight))
    fail("{} has other scales than when the optimizer was made", what);
  return weight;
}

void ParameterTable::move_weights(const Addresses& addresses) {
  std::vector<Region> regions = written_;
  for (Region& region : regions) {
    const auto move = addresses.find(region.entry);
    if (move == addresses.end() || region.begin != address(entries_[region.entry].weight.data)) continue;
    region.end = address(move->second) + (region.end - region.begin);
    region.begin = address(move->second);
  }
  std::ranges::stable_sort(regions, {}, &Region::begin);
  require_disjoint(regions);
  written_ = std::move(regions);
  for (const auto& [index, data] : addresses)
    entries_[index].parameter.weight.data = entries_[index].weight.data = data;
}

}  // namespace fp8opt::detail
