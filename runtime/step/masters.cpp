#include "runtime/step/masters.h"

#include <algorithm>

#include "base/text.h"
#include "fp8opt/detail/optimizer/weight_scale.h"

namespace fp8opt::detail {
namespace {

struct Source {
  TensorRef values;  // without elements for an entry that is left alone
  bool is_initial = false;
  float amax = 0;
};

void require_scale(Device& device, const Entry& entry) {
  if (entry.weight.scale_inv == nullptr || entry.weight.size() == 0) return;
  float scale_inv = 0;
  device.download(&scale_inv, entry.weight.scale_inv, sizeof scale_inv);
  require_usable_scale(entry, scale_inv, "the weight's");
}

// Where each entry's values come from. They are all finite.
std::vector<Source> checked_sources(const std::vector<Entry>& entries, const std::shared_ptr<Device>& device,
                                    bool use_initial, const std::vector<bool>& chosen) {
  Buffer<std::uint32_t> amax(device, entries.size(), "checking the weights");
  std::vector<Source> sources;
  for (const Entry& entry : entries) {
    if (!chosen.empty() && !chosen[entry.index]) {
      sources.emplace_back();
      continue;
    }
    const bool is_initial = use_initial && !entry.initial.empty();
    if (!is_initial) require_scale(*device, entry);
    const TensorRef& values = is_initial ? entry.initial : entry.weight;
    device->amax(values, values.all(), amax.data() + entry.index);
    sources.push_back({values, is_initial});
  }
  const std::vector<std::uint32_t> amax_bits = amax.read();
  for (std::size_t index = 0; index < entries.size(); ++index) {
    Source& source = sources[index];
    source.amax = scalar::to_float(amax_bits[index]);
    require_usable_amax(entries[index], source.amax, source.is_initial ? "the initial value" : "the weight");
  }
  return sources;
}

// The pieces of a split tensor share one scale.
void widen_amax_to_whole_tensors(const Sharding& sharding, std::vector<Source>& sources) {
  std::vector<float> amax(sources.size());
  std::ranges::transform(sources, amax.begin(), &Source::amax);
  amax = sharding.whole_amax(std::move(amax));
  for (std::size_t index = 0; index < sources.size(); ++index) sources[index].amax = amax[index];
}

// For a weight that no separate master can be cast into later.
void cast_with_scale(const std::shared_ptr<Device>& device, const TensorRef& source, const TensorRef& weight,
                     float scale) {
  const Buffer<float> on_device(device, std::vector{scale}, "a weight's scale");
  device->cast(source, weight, weight.all(), {.scale = on_device.data()});
  const float scale_inv = 1 / scale;
  if (weight.scale_inv != nullptr) device->upload(weight.scale_inv, &scale_inv, sizeof scale_inv);
  device->wait();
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

void require_usable_scale(const Entry& entry, float scale_inv, std::string_view whose) {
  if (scale_inv > 0 && is_finite(scale_inv)) return;
  fail("{}: {} scale_inv is {}; set it, or give the first values as `initial`", entry.label, whose,
       scale_inv);
}

void require_usable_amax(const Entry& entry, float amax, std::string_view holder) {
  constexpr std::uint16_t kF16Infinity = 0x7C00;
  if (!is_finite(amax)) fail("{}: {} holds {}", entry.label, holder, amax > 0 ? "an infinity" : "a NaN");
  if (entry.weight.dtype == DType::f16 && scalar::to_half(amax) == kF16Infinity) {
    fail("{}: {} holds the value {}, which is too large for an f16 weight; the largest is 65504", entry.label,
         holder, amax);
  }
}

Masters::Masters(const Ranks& ranks, ParameterTable& table, const Sharding& sharding, const StateStore& store,
                 StepState& state, Stepper& stepper, Start start)
    : ranks_(ranks),
      device_(store.device()),
      table_(table),
      sharding_(sharding),
      store_(store),
      state_(state),
      stepper_(stepper),
      written_amax_(
          ranks.together([&] { return Buffer<std::uint32_t>(ranks.device(), 1, "checking the weights"); })) {
  if (start == Start::from_weights) take(true);
  stepper.attach();
}

void Masters::take(bool use_initial, const std::vector<bool>& chosen) {
  std::vector<Source> sources = ranks_.together(
      [&] { return checked_sources(table_.entries(), ranks_.device(), use_initial, chosen); });
  widen_amax_to_whole_tensors(sharding_, sources);
  std::vector<ParameterState> states = state_.parameters();
  for (ParameterState& state : states) state.change = Change::none;
  for (const Entry& entry : table_.entries()) {
    const Source& source = sources[entry.index];
    if (source.values.size() == 0) continue;
    if (entry.plan < 0) {
      const float target = default_amax_target(entry.weight.dtype);
      const float scale =
          needs_scale(entry.weight) ? current_scale(entry.weight.scaling, source.amax, target) : 1;
      if (source.is_initial) cast_with_scale(ranks_.device(), source.values, entry.weight, scale);
      continue;
    }
    const ParameterPlan& plan = store_.plans()[entry.plan];
    ParameterState& state = states[entry.plan];
    state.change = Change::replaced;
    if (plan.weight_is_master() && has_tensor_scale(plan)) {
      state.scale = state.next_scale = scale_with_headroom(plan.weight.dtype, source.amax, state.scale);
      cast_with_scale(ranks_.device(), source.values, plan.weight, state.scale);
    } else {
      device_.cast(source.values, plan.master, plan.owned, {});
    }
  }
  rebuild_weights(states);
  for (const Entry* entry : table_.trained()) {
    if (sources[entry->index].values.size() != 0) store_.restart_average(*entry);
  }
}

void Masters::rebuild_weights(const std::vector<ParameterState>& states) {
  std::uint32_t* const weight_amax = state_.plan().weight_amax;
  device_.zero(weight_amax, state_.plan().amax_count * sizeof(std::uint32_t));
  for (const Entry* entry : table_.trained()) {
    const ParameterPlan& plan = store_.plans()[entry->plan];
    if (states[entry->plan].change == Change::none || plan.weight.size() == 0) continue;
    if (has_tensor_scale(plan)) {
      device_.amax(plan.master, plan.owned, weight_amax + plan.amax_slot);
    } else {
      write_unit_scale(device_, entry->weight);
      write_unit_scale(device_, entry->transposed);
    }
  }
  state_.write_parameters(states);
  stepper_.finish_weights();
  for (const Entry& entry : table_.entries()) {
    if (entry.plan < 0) transpose_weight(entry);  // no step writes a frozen one's
  }
}

void Masters::transpose_weight(const Entry& entry) const {
  if (entry.transposed.empty() || entry.weight.size() == 0) return;
  TensorRef unscaled = entry.weight;
  unscaled.scale_inv = nullptr;
  device_.cast(unscaled, entry.transposed, unscaled.all(),
               {.arrangement = transposing_into(entry.transposed)});
  if (entry.transposed.scale_inv != entry.weight.scale_inv) {
    device_.copy(entry.transposed.scale_inv, entry.weight.scale_inv, sizeof(float));
  }
}

}  // namespace fp8opt::detail
