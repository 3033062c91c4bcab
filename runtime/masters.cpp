// Masters that change outside a step, and the working weights that follow them.
#include <algorithm>

#include "base/text.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {
namespace {

constexpr std::int64_t kStagingElements = std::int64_t{1} << 18;

struct Source {
  TensorRef values;  // without elements for an entry that is left alone
  bool is_initial = false;
  float amax = 0;
};

void require_scale(Device& device, const Entry& entry) {
  if (entry.weight.scale_inv == nullptr || entry.weight.size() == 0) return;
  float scale_inv = 0;
  device.download(&scale_inv, entry.weight.scale_inv, sizeof scale_inv);
  if (scale_inv > 0 && is_finite(scale_inv)) return;
  fail("{}: the weight's scale_inv is {}; set it, or give the first values as `initial`", entry.label,
       scale_inv);
}

// Where each entry's values come from. They are all finite.
std::vector<Source> checked_sources(const Runtime& runtime, bool use_initial,
                                    const std::vector<bool>& chosen) {
  const std::vector<Entry>& entries = runtime.table.entries;
  Buffer<std::uint32_t> amax(runtime.device, entries.size(), "checking the weights");
  std::vector<Source> sources;
  for (const Entry& entry : entries) {
    if (!chosen.empty() && !chosen[sources.size()]) {
      sources.emplace_back();
      continue;
    }
    const bool is_initial = use_initial && !entry.initial.empty();
    if (!is_initial) require_scale(*runtime.device, entry);
    const TensorRef& values = is_initial ? entry.initial : entry.weight;
    runtime.device->amax(values, values.all(), amax.data() + sources.size());
    sources.push_back({values, is_initial});
  }
  const std::vector<std::uint32_t> amax_bits = amax.read();
  for (std::size_t index = 0; index < entries.size(); ++index) {
    Source& source = sources[index];
    source.amax = scalar::to_float(amax_bits[index]);
    const Entry& entry = entries[index];
    if (!is_finite(source.amax)) {
      fail("{}: the {} holds {}", entry.label, source.is_initial ? "initial value" : "weight",
           source.amax > 0 ? "an infinity" : "a NaN");
    }
    if (entry.weight.dtype == DType::f16 && scalar::to_half(source.amax) == 0x7C00) {
      fail("{}: the value {} is too large for an f16 weight", entry.label, source.amax);
    }
  }
  return sources;
}

// The pieces of a split tensor share one scale.
void widen_amax_to_whole_tensors(const Ranks& ranks, std::vector<Source>& sources) {
  std::vector<float> amax(sources.size());
  std::ranges::transform(sources, amax.begin(), &Source::amax);
  amax = ranks.whole_amax(std::move(amax));
  for (std::size_t index = 0; index < sources.size(); ++index) sources[index].amax = amax[index];
}

// For a weight that no separate master can be cast into later.
void cast_with_scale(const Runtime& runtime, const TensorRef& source, const TensorRef& weight, float scale) {
  const Buffer<float> on_device(runtime.device, std::vector{scale}, "a weight's scale");
  runtime.device->cast(source, weight, weight.all(), {.scale = on_device.data()});
  const float scale_inv = 1 / scale;
  if (weight.scale_inv != nullptr) runtime.device->upload(weight.scale_inv, &scale_inv, sizeof scale_inv);
  runtime.device->wait();
}

bool needs_scale(const TensorRef& weight) {
  return format_of(weight.dtype).bits < 16 && weight.scale_inv != nullptr &&
         takes_tensor_scale(weight.dtype, weight.scaling);
}

void write_unit_scale(Device& device, const TensorRef& weight) {
  const float one = 1;
  if (weight.scale_inv != nullptr) device.upload(weight.scale_inv, &one, sizeof one);
}

}  // namespace

void Runtime::take_masters(bool use_initial, const std::vector<bool>& chosen) {
  std::vector<Source> sources = ranks.together([&] { return checked_sources(*this, use_initial, chosen); });
  widen_amax_to_whole_tensors(ranks, sources);
  std::vector<Change> changes(plans.size(), Change::none);
  for (std::size_t index = 0; index < sources.size(); ++index) {
    const Entry& entry = table.entries[index];
    const Source& source = sources[index];
    if (source.values.size() == 0) continue;
    if (entry.plan < 0) {
      const float target = default_amax_target(entry.weight.dtype);
      const float scale =
          needs_scale(entry.weight) ? current_scale(entry.weight.scaling, source.amax, target) : 1;
      if (source.is_initial) cast_with_scale(*this, source.values, entry.weight, scale);
      continue;
    }
    const ParameterPlan& plan = plans[entry.plan];
    changes[entry.plan] = Change::replaced;
    if (plan.weight_is_master && has_tensor_scale(plan)) {
      ParameterState state = states.read(entry.plan);
      state.scale = state.next_scale = scale_with_headroom(plan.weight.dtype, source.amax, state.scale);
      states.write(entry.plan, state);
      cast_with_scale(*this, source.values, plan.weight, state.scale);
    } else {
      device->cast(source.values, plan.master, plan.owned, {});
    }
  }
  rebuild_weights(changes, states.read());
}

void Runtime::rebuild_weights(const std::vector<Change>& changes, std::vector<ParameterState> values) {
  device->zero(weight_amax.data(), weight_amax.size() * sizeof(std::uint32_t));
  for (std::size_t index = 0; index < plans.size(); ++index) {
    const ParameterPlan& plan = plans[index];
    values[index].change = changes[index];
    if (changes[index] == Change::none || plan.weight.size() == 0) continue;
    if (has_tensor_scale(plan)) {
      device->amax(plan.master, plan.owned, weight_amax.data() + plan.amax_slot);
    } else {
      write_unit_scale(*device, table.entries[entry_of_plan[index]].weight);
      write_unit_scale(*device, table.entries[entry_of_plan[index]].transposed);
    }
  }
  states.write(values);
  finish_weights();
  for (const Entry& entry : table.entries) {
    if (entry.plan < 0) transpose_weight(entry);  // no step writes a frozen one's
  }
}

void Runtime::transpose_weight(const Entry& entry) const {
  if (entry.transposed.empty() || entry.weight.size() == 0) return;
  TensorRef unscaled = entry.weight;
  unscaled.scale_inv = nullptr;
  device->cast(unscaled, entry.transposed, unscaled.all(),
               {.arrangement = transposing_into(entry.transposed)});
  if (entry.transposed.scale_inv != entry.weight.scale_inv) {
    device->copy(entry.transposed.scale_inv, entry.weight.scale_inv, sizeof(float));
  }
}

void Runtime::read_floats(const TensorRef& tensor, Range range, float* host) const {
  const Buffer<float> staging(device, std::min(range.size(), kStagingElements), "reading state");
  for (std::int64_t begin = range.begin; begin < range.end; begin += kStagingElements) {
    const Range piece{begin, std::min(begin + kStagingElements, range.end)};
    device->cast(tensor, float_ref(staging.data(), tensor, piece), piece, {});
    device->download(host + (begin - range.begin), staging.data(), piece.size() * sizeof(float));
  }
}

}  // namespace fp8opt::detail
