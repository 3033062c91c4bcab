#include <algorithm>
#include <optional>

#include "base/text.h"
#include "fp8opt/detail/optimizer/cuda/passes.h"
#include "optimizer/engine.h"
#include "tensor/cuda/staging.h"

namespace fp8opt::detail {
namespace {

// Owns the tables of a Chunks.
class ChunkTables {
 public:
  ChunkTables(const EngineSetup& setup, const CudaStream& stream, Range (*extent)(const ParameterPlan&),
              std::int64_t elements = chunk_elements()) {
    constexpr std::string_view kPurpose = "the division of the work";
    std::vector<std::int64_t> first{0};
    for (const ParameterPlan& parameter : setup.parameters) {
      first.push_back(first.back() + ceil_div(extent(parameter).size(), elements));
    }
    first_ = {setup.device, first, kPurpose};
    owners_ = {setup.device, static_cast<std::size_t>(first.back()), kPurpose};
    fill_chunk_owners(stream, first_.data(), setup.plan.parameter_count, owners_.data(), first.back());
  }

  Chunks chunks() const { return {first_.data(), owners_.data(), static_cast<std::int64_t>(owners_.size())}; }

 private:
  Buffer<std::int64_t> first_;
  Buffer<std::int32_t> owners_;
};

Range panel_extent(const ParameterPlan& parameter) {
  return has_panel_casts(parameter) ? parameter.owned : Range{};
}

PinnedMemory allocate_fault_flag(int device) {
  const DeviceGuard guard(device);
  PinnedMemory flag = allocate_pinned(sizeof(std::uint32_t), "the fault flag");
  std::fill_n(flag.get(), sizeof(std::uint32_t), std::byte{0});
  return flag;
}

class CudaEngine final : public Engine {
 public:
  explicit CudaEngine(const EngineSetup& setup)
      : device_(setup.device),
        launch_{CudaStream(setup.context), {}},
        fault_memory_(allocate_fault_flag(setup.context.device)),
        owned_(setup, launch_.stream, [](const ParameterPlan& parameter) { return parameter.owned; }),
        whole_(setup, launch_.stream, [](const ParameterPlan& parameter) { return parameter.weight.all(); }),
        panel_shares_(setup, launch_.stream, panel_extent, kPanelShare),
        updates_(device_, setup.parameters.size(), "the scalars of each update"),
        clock_(device_, 1, "the phase times") {
    if (setup.built_in != nullptr) {
      built_in_ = *setup.built_in;
    } else if (setup.rule != nullptr) {
      user_rule_ = setup.rule->compiled;
      if (user_rule_.cuda_update == nullptr) {
        fail("rule {} has no GPU code: call make_rule in a file that nvcc compiles", quote(setup.rule->name));
      }
    }
    launch_.arguments = {setup.plan, owned_.chunks(), updates_.data(), clock_.data()};
    preload();
  }

  void measure() override { launch_measure(launch_); }
  void decide(bool veto) override { launch_decide(launch_, veto, fault_flag()); }

  void update() override {
    if (built_in_) launch_built_in_update(launch_, *built_in_);
    if (user_rule_.cuda_update != nullptr) user_rule_.cuda_update(user_rule_.functor.get(), launch_);
  }

  void finish_weights() override { launch_finish_weights(launch_, panel_shares_.chunks()); }
  void unscale_gradients(float* const* destinations) override {
    launch_unscale_gradients(launch_, destinations);
  }
  void zero_gradients() override { launch_zero_gradients(launch_, whole_.chunks()); }

  bool fault_seen() override { return *static_cast<volatile std::uint32_t*>(fault_flag()) != 0; }

  // The wait keeps a step that is still queued from raising the flag again.
  void clear_fault() override {
    device_->zero(&launch_.arguments.plan.scalars->fault, sizeof(StepScalars::fault));
    device_->wait();
    *fault_flag() = 0;
  }

  void enter(Phase phase) override { launch_enter_phase(launch_, phase); }

  PhaseTimes times() override {
    const PhaseClock clock = clock_.read(0);
    const auto seconds = [&](Phase phase) { return 1e-9 * clock.nanoseconds[static_cast<int>(phase)]; };
    return {seconds(Phase::reduce), seconds(Phase::measure), seconds(Phase::update), seconds(Phase::gather)};
  }

 private:
  void preload() {
    launch_.preload = true;
    enter(Phase::idle);
    measure();
    decide(false);
    update();
    finish_weights();
    unscale_gradients(nullptr);
    zero_gradients();
    launch_.preload = false;
  }

  std::uint32_t* fault_flag() const { return reinterpret_cast<std::uint32_t*>(fault_memory_.get()); }

  std::shared_ptr<Device> device_;
  CudaUpdateLaunch launch_;
  std::optional<OptimizerConfig> built_in_;
  CompiledRule user_rule_;

  PinnedMemory fault_memory_;  // outlives the buffers, whose release waits for the kernels that may write it
  ChunkTables owned_;
  ChunkTables whole_;
  ChunkTables panel_shares_;
  Buffer<UpdateScalars> updates_;
  Buffer<PhaseClock> clock_;
};

}  // namespace

std::unique_ptr<Engine> make_cuda_engine(const EngineSetup& setup) {
  return std::make_unique<CudaEngine>(setup);
}

}  // namespace fp8opt::detail
