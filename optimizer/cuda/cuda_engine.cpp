#include <algorithm>
#include <optional>

#include "base/text.h"
#include "fp8opt/detail/optimizer/cuda/passes.h"
#include "optimizer/cuda/cuda_matrix_passes.h"
#include "optimizer/engine.h"
#include "tensor/cuda/staging.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kDivision = "the tables that divide a step among the GPU's threads";

// Owns the tables of a Chunks.
class ChunkTables {
 public:
  ChunkTables(const std::shared_ptr<Device>& device, const std::vector<ParameterPlan>& parameters,
              const CudaStream& stream, Range (*extent)(const ParameterPlan&),
              std::int64_t elements = chunk_elements()) {
    for (const ParameterPlan& parameter : parameters) {
      host_first_.push_back(host_first_.back() + ceil_div(extent(parameter).size(), elements));
    }
    first_ = {device, host_first_, kDivision};
    owners_ = {device, static_cast<std::size_t>(host_first_.back()), kDivision};
    fill_chunk_owners(stream, first_.data(), static_cast<std::int32_t>(parameters.size()), owners_.data(),
                      host_first_.back());
  }

  Chunks chunks() const { return chunks({0, std::ssize(host_first_) - 1}); }
  Chunks chunks(Range parameters) const {
    return {first_.data(), owners_.data(), {host_first_[parameters.begin], host_first_[parameters.end]}};
  }

 private:
  std::vector<std::int64_t> host_first_{0};
  Buffer<std::int64_t> first_;
  Buffer<std::int32_t> owners_;
};

Range owned_extent(const ParameterPlan& parameter) { return parameter.owned; }
Range whole_extent(const ParameterPlan& parameter) { return parameter.weight.all(); }
Range panel_extent(const ParameterPlan& parameter) {
  return has_panel_casts(parameter) ? parameter.owned : Range{};
}

PinnedMemory allocate_fault_flag(int device) {
  const DeviceGuard guard(device);
  PinnedMemory flag = allocate_pinned(sizeof(std::uint32_t), "the flag that reports a LossScaleError");
  std::fill_n(flag.get(), sizeof(std::uint32_t), std::byte{0});
  return flag;
}

class CudaEngine final : public Engine {
 public:
  explicit CudaEngine(const EngineSetup& setup)
      : device_(setup.device),
        parameters_(setup.parameters),
        launch_{CudaStream(setup.context), {}},
        fault_memory_(allocate_fault_flag(setup.context.device)),
        owned_(device_, setup.parameters, launch_.stream, owned_extent),
        whole_(device_, setup.parameters, launch_.stream, whole_extent),
        panel_shares_(device_, setup.parameters, launch_.stream, panel_extent, kPanelShare),
        updates_(device_, setup.parameters.size() * prepared_update_bytes(), "the prepared updates"),
        finished_blocks_(device_, 1, "the phase times"),
        clock_(device_, 1, "the phase times") {
    launch_.arguments = {setup.plan, owned_.chunks(), reinterpret_cast<PreparedUpdate*>(updates_.data()),
                         clock_.data()};
    preload();
  }

  void clear_tally() override { launch_clear_tally(launch_); }
  void measure(Range parameters) override { launch_measure(launch_over(parameters)); }
  void decide(bool veto) override { launch_decide(launch_, veto, fault_flag()); }

  void decide_tensor(int parameter) override {
    CudaUpdateLaunch alone = launch_over({parameter, parameter + 1});
    alone.arguments.plan = alone.arguments.plan.for_one_tensor();
    launch_measure(alone);
    launch_decide_tensor(launch_, parameter);
  }
  void close_released_step() override { launch_close_released_step(launch_, fault_flag()); }

  std::unique_ptr<Updater> make_updater(const Algorithm& algorithm) override {
    return std::make_unique<RuleUpdater>(*this, algorithm);
  }

  std::unique_ptr<PartUpdater> make_part_updater(std::vector<Part> parts) override {
    // The update kernel reads no more of a plan than these.
    std::vector<ParameterPlan> plans;
    plans.reserve(parts.size());
    for (const Part& part : parts)
      plans.push_back({.owned = part.range, .placement = parameters_[part.parameter].placement});
    return std::make_unique<StageUpdater>(*this, parts, plans);
  }

  std::unique_ptr<MatrixPasses> make_matrix_passes() override {
    return make_cuda_matrix_passes(launch_.stream, device_);
  }

  void finish_weights() override {
    launch_finish_weights(launch_, panel_shares_.chunks(), finished_blocks_.data());
  }
  void unscale_gradients(Range parameters, float* const* destinations) override {
    launch_unscale_gradients(launch_over(parameters), destinations);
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
  PhaseTimes times() override { return clock_.read(0).times(); }

 private:
  class RuleUpdater final : public Updater {
   public:
    RuleUpdater(const CudaEngine& engine, const Algorithm& algorithm)
        : engine_(engine), built_in_(algorithm.built_in()), rule_(algorithm.rule().compiled) {
      if (!built_in_ && rule_.cuda_update == nullptr) {
        fail("rule {} has no GPU code: call make_rule in a file that nvcc compiles", quote(algorithm.name()));
      }
      run({engine.launch_.stream, engine.launch_.arguments, /*preload=*/true});
    }

    void update(Range parameters) override { run(engine_.launch_over(parameters)); }

   private:
    void run(const CudaUpdateLaunch& launch) const {
      if (built_in_) return launch_built_in_update(launch, *built_in_);
      rule_.cuda_update(rule_.functor.get(), launch);
    }

    const CudaEngine& engine_;
    std::optional<OptimizerConfig> built_in_;
    CompiledRule rule_;
  };

  class StageUpdater final : public PartUpdater {
   public:
    StageUpdater(const CudaEngine& engine, const std::vector<Part>& parts,
                 const std::vector<ParameterPlan>& plans)
        : of_parameters_(engine.launch_.arguments.updates),
          parts_(engine.device_, parts, kDivision),
          plans_(engine.device_, plans, kDivision),
          chunks_(engine.device_, plans, engine.launch_.stream, owned_extent),
          updates_(engine.device_, parts.size() * prepared_update_bytes(), kDivision),
          launch_(engine.launch_) {
      launch_.arguments.plan.parameters = plans_.data();
      launch_.arguments.updates = reinterpret_cast<PreparedUpdate*>(updates_.data());
      launch_.preload = true;
      update(Stage::assign, {});
      launch_.preload = false;
    }

    void update(Stage stage, Range parts) override {
      launch_.arguments.chunks = chunks_.chunks(parts);
      launch_prepare_parts(launch_, of_parameters_, parts_.data(), parts, stage);
      launch_stage_update(launch_, stage);
    }

   private:
    const PreparedUpdate* of_parameters_;
    Buffer<Part> parts_;
    Buffer<ParameterPlan> plans_;
    ChunkTables chunks_;
    Buffer<std::uint8_t> updates_;
    CudaUpdateLaunch launch_;
  };

  CudaUpdateLaunch launch_over(Range parameters) const {
    CudaUpdateLaunch launch = launch_;
    launch.arguments.chunks = owned_.chunks(parameters);
    return launch;
  }

  void preload() {
    launch_.preload = true;
    enter(Phase::idle);
    clear_tally();
    measure({});
    decide(false);
    launch_decide_tensor(launch_, 0);
    close_released_step();
    finish_weights();
    unscale_gradients({}, nullptr);
    zero_gradients();
    launch_.preload = false;
  }

  std::uint32_t* fault_flag() const { return reinterpret_cast<std::uint32_t*>(fault_memory_.get()); }

  std::shared_ptr<Device> device_;
  const std::vector<ParameterPlan>& parameters_;
  CudaUpdateLaunch launch_;

  PinnedMemory fault_memory_;  // outlives the buffers, whose release waits for the kernels that may write it
  ChunkTables owned_;
  ChunkTables whole_;
  ChunkTables panel_shares_;
  Buffer<std::uint8_t> updates_;
  Buffer<unsigned> finished_blocks_;
  Buffer<PhaseClock> clock_;
};

}  // namespace

std::unique_ptr<Engine> make_cuda_engine(const EngineSetup& setup) {
  return std::make_unique<CudaEngine>(setup);
}

}  // namespace fp8opt::detail
