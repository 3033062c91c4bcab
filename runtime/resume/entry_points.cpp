// The members of FP8Optimizer that save and load.
#include "base/errors.h"
#include "base/float_mode.h"
#include "fp8opt/fp8_optimizer.h"
#include "runtime/resume/resume.h"

namespace fp8opt {

detail::ResumeState& detail::resume_state(Runtime& runtime) {
  if (runtime.resume == nullptr) runtime.resume = std::make_shared<ResumeState>();
  return *runtime.resume;
}

namespace {

std::unique_ptr<detail::Runtime> start_from(const FromCheckpoint& checkpoint,
                                            const std::vector<Parameter>& parameters, const Config& config,
                                            const Context& context, const detail::OptimizerChoice& choice) {
  const detail::IeeeMode ieee;
  return detail::naming_out_of_memory([&] {
    auto runtime =
        std::make_unique<detail::Runtime>(parameters, config, context, choice, detail::Start::empty);
    load_checkpoint(*runtime, checkpoint.path, checkpoint.options, detail::Start::empty);
    return runtime;
  });
}

}  // namespace

FP8Optimizer::FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
                           const Config& config, const Context& context)
    : runtime_(start_from(checkpoint, parameters, config, context, {})) {}

FP8Optimizer::FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
                           const Config& config, const Rule& rule, const Context& context)
    : runtime_(start_from(checkpoint, parameters, config, context, {.rule = rule})) {}

FP8Optimizer::FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
                           const Config& config, std::shared_ptr<Optimizer> optimizer, const Context& context)
    : runtime_(start_from(checkpoint, parameters, config, context, {.subclass = std::move(optimizer)})) {}

void FP8Optimizer::save(const std::string& path, const SaveOptions& options) {
  runtime_->require_usable_here();
  const detail::IeeeMode ieee;
  save_checkpoint(*runtime_, path, options);
}

void FP8Optimizer::wait_for_save() { finish_background_save(*runtime_); }

LoadReport FP8Optimizer::load(const std::string& path, const LoadOptions& options) {
  runtime_->require_usable_here();
  const detail::IeeeMode ieee;
  return load_checkpoint(*runtime_, path, options, detail::Start::from_weights);
}

const LoadReport& FP8Optimizer::last_load() const { return resume_state(*runtime_).last_load; }

}  // namespace fp8opt
