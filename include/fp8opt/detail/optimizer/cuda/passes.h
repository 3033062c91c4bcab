// The launches behind the CUDA Engine. None of them waits. A step of one rank is seven: clear, measure,
// decide, prepare, update, settle and recast. Weights that are cast in panels add an eighth.
#pragma once

#include <cstdint>

#include "fp8opt/config.h"
#include "fp8opt/detail/optimizer/decide.h"
#include "fp8opt/detail/optimizer/plan.h"
#include "fp8opt/detail/tensor/cuda/stream.h"

namespace fp8opt::detail {

// A chunk is a range of one parameter that a block of threads takes as a unit. Chunks are numbered through
// all parameters, so the number of launches does not grow with theirs. The kernels choose the size, so that
// tuning it recompiles no host code.
std::int64_t chunk_elements();

// Enough panels to be worth a block's preparations, and few enough that the blocks end together.
inline constexpr std::int64_t kPanelShare = 4 * kPanelRows * kPanelRows;

struct Chunks {
  const std::int64_t* first;   // of each parameter, and then the count
  const std::int32_t* owners;  // the parameter of each chunk
  Range numbers;               // those that a launch covers
};

struct Part;  // see parts.h
enum class Stage : std::uint8_t;

struct PreparedUpdate;  // see update_task.h
std::size_t prepared_update_bytes();

struct PassArguments {
  StepPlan plan;
  Chunks chunks;            // of the owned ranges of some or all parameters
  PreparedUpdate* updates;  // for each parameter
  PhaseClock* clock;
};

struct CudaUpdateLaunch {
  CudaStream stream;
  PassArguments arguments;
  bool preload = false;  // load the kernels in place of launching them

  template <class... Parameters, class... Arguments>
  void run(std::string_view doing, void (*kernel)(PassArguments, Parameters...), dim3 blocks,
           unsigned threads, const Arguments&... more) const {
    if (preload) {
      stream.preload(kernel);
    } else {
      stream.launch(doing, kernel, blocks, threads, arguments, more...);
    }
  }
};

void fill_chunk_owners(const CudaStream& stream, const std::int64_t* first, std::int32_t parameter_count,
                       std::int32_t* owners, std::int64_t chunk_count);

void launch_clear_tally(const CudaUpdateLaunch& launch);
void launch_measure(const CudaUpdateLaunch& launch);
// These two set *fault_flag, which is host memory, along with StepScalars::fault.
void launch_decide(const CudaUpdateLaunch& launch, bool veto, std::uint32_t* fault_flag);
void launch_close_released_step(const CudaUpdateLaunch& launch, std::uint32_t* fault_flag);
void launch_decide_tensor(const CudaUpdateLaunch& launch, int parameter);
void launch_built_in_update(const CudaUpdateLaunch& launch, const OptimizerConfig& config);
// These two take a launch in which parts stand for the parameters. `of_parameters` has the step's own
// updates.
void launch_prepare_parts(const CudaUpdateLaunch& launch, const PreparedUpdate* of_parameters,
                          const Part* parts, Range chosen, Stage stage);
void launch_stage_update(const CudaUpdateLaunch& launch, Stage stage);
// `panel_shares` cuts the parameters that has_panel_casts into chunks of kPanelShare. Any add a launch.
// *finished_blocks is 0 before and after.
void launch_finish_weights(const CudaUpdateLaunch& launch, const Chunks& panel_shares,
                           unsigned* finished_blocks);
bool has_panel_casts(const ParameterPlan& parameter);
void launch_unscale_gradients(const CudaUpdateLaunch& launch, float* const* destinations);
void launch_zero_gradients(const CudaUpdateLaunch& launch, const Chunks& whole_tensors);
void launch_enter_phase(const CudaUpdateLaunch& launch, Phase phase);

}  // namespace fp8opt::detail
