// The parts of the report of `fp8opt plan`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tools/cli/plan/footprint.h"
#include "tools/cli/report.h"

namespace fp8opt::cli {

struct GpuRoom {
  std::string name;
  std::int64_t memory = 0;
  std::int64_t activations = 0;  // the least that a run has to leave for them
};

struct PlannedStep {
  std::int64_t batch = 1;
  std::int64_t sequence = 0;  // the model's context length
  bool recomputes = false;
};

// Whether the run fits, and if not, what would.
void report_fit(Report& report, const PlannedModel& model, const RunOptions& options,
                const std::optional<GpuRoom>& gpu);
void report_weights(Report& report, const ModelDescription& model, const LayerPolicy& policy);
void report_groups(Report& report, const PlannedModel& model, const Config& config);
void report_memory(Report& report, const PlannedModel& model, std::int64_t parameters, RunSetup setup);
// The peak is one GPU's, in FLOP/s.
void report_flops(Report& report, const ModelDescription& model, const PlannedStep& step,
                  std::optional<double> peak, std::int64_t ranks);

}  // namespace fp8opt::cli
