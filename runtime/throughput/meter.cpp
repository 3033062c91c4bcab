#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <filesystem>

#include "base/log.h"
#include "base/text.h"
#include "comm/host_collectives.h"
#include "fp8opt/fp8_optimizer.h"
#include "fp8opt/throughput.h"
#include "runtime/throughput/metrics_file.h"
#include "tensor/device.h"

namespace fp8opt {
namespace {

// One rank's share of a report, or the sum of all.
struct Totals {
  double seconds = 0;
  double tokens = 0;
  double flops = 0;
  double recomputed_flops = 0;
  double peak = 0;  // NaN where it is unknown, which spreads to the sum
};

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

MeterOptions checked(MeterOptions options) {
  if (options.every < 1) detail::fail("MeterOptions::every is {}, but must be at least 1", options.every);
  if (options.peak_flops && !(*options.peak_flops > 0 && std::isfinite(*options.peak_flops))) {
    detail::fail("MeterOptions::peak_flops is {}, but must be positive and finite", *options.peak_flops);
  }
  if (!options.clock) options.clock = steady_seconds;
  return options;
}

void check(const StepWork& work) {
  const bool finite = std::isfinite(work.flops) && std::isfinite(work.recomputed_flops);
  if (finite && work.tokens >= 0 && work.flops >= 0 && work.recomputed_flops >= 0) return;
  detail::fail(
      "StepWork has {} tokens, {} flops and {} recomputed_flops, but each must be finite and not negative",
      work.tokens, work.flops, work.recomputed_flops);
}

Totals over_ranks(const detail::HostCollectives& ranks, const Totals& own) {
  std::string bytes(sizeof own, '\0');
  std::memcpy(bytes.data(), &own, sizeof own);
  Totals sum;
  for (const std::string& part : ranks.all_gather(bytes)) {
    Totals rank;
    std::memcpy(&rank, part.data(), std::min(sizeof rank, part.size()));
    sum.seconds = std::max(sum.seconds, rank.seconds);
    sum.tokens += rank.tokens;
    sum.flops += rank.flops;
    sum.recomputed_flops += rank.recomputed_flops;
    sum.peak += rank.peak;
  }
  return sum;
}

Throughput rates_of(const Totals& totals, std::int64_t steps) {
  Throughput result{.steps = steps, .seconds = totals.seconds};
  if (totals.seconds <= 0) return result;
  result.steps_per_second = static_cast<double>(steps) / totals.seconds;
  result.tokens_per_second = totals.tokens / totals.seconds;
  result.flops_per_second = totals.flops / totals.seconds;
  if (std::isnan(totals.peak) || totals.flops == 0) return result;
  result.mfu = result.flops_per_second / totals.peak;
  result.hfu = (totals.flops + totals.recomputed_flops) / totals.seconds / totals.peak;
  return result;
}

}  // namespace

class ThroughputMeter::State {
 public:
  State(MeterOptions options, const Context& context)
      : options_(checked(std::move(options))),
        device_(detail::make_device(context)),
        ranks_(context.world, device_, context.stream) {
    ranks_.together([&] {
      if (ranks_.rank() == 0 && !options_.jsonl_path.empty()) file_.emplace(options_.jsonl_path);
    });
    resume();
  }

  // Whether a report is due.
  bool add(const StepWork& work) {
    check(work);
    if (!running_since_) detail::fail("ThroughputMeter::step was called between pause and resume");
    totals_.tokens += static_cast<double>(work.tokens);
    totals_.flops += work.flops;
    totals_.recomputed_flops += work.recomputed_flops;
    ++all_steps_;
    return ++steps_ >= options_.every;
  }

  std::optional<Throughput> report(const FP8Optimizer* optimizer) {
    if (steps_ == 0) return std::nullopt;
    if (running_since_) running_since_ = count_time();
    totals_.peak = options_.peak_flops.value_or(NAN);
    const Totals sum = over_ranks(ranks_, std::exchange(totals_, {}));
    Throughput result = rates_of(sum, std::exchange(steps_, 0));
    result.step = all_steps_;
    if (optimizer != nullptr) result.reports = new_reports(*optimizer, result.steps);
    if (optimizer != nullptr) open_configured_file(optimizer->config().metrics_folder);
    if (file_) file_->append(result);
    if (options_.callback) options_.callback(result);
    return result;
  }

  void pause() {
    if (running_since_) count_time();
    running_since_.reset();
  }

  void resume() {
    if (!running_since_) running_since_ = time_when_idle();
  }

 private:
  // The run is under way by now, and metrics are no reason to end it.
  void open_configured_file(const std::string& folder) {
    if (file_ || folder.empty() || ranks_.rank() != 0 || std::exchange(has_tried_folder_, true)) return;
    std::error_code told_by_open;
    std::filesystem::create_directories(folder, told_by_open);
    try {
      file_.emplace(std::filesystem::path(folder) / "metrics.jsonl");
    } catch (const IoError& error) {
      detail::log_warning(error.what());
    }
  }

  // Work that is only queued has not happened yet.
  double time_when_idle() {
    device_->wait();
    return options_.clock();
  }

  double count_time() {
    const double now = time_when_idle();
    totals_.seconds += now - running_since_.value_or(now);
    return now;
  }

  // At most one for each step of the meter, and none twice unless a load went back in time.
  std::vector<StepReport> new_reports(const FP8Optimizer& optimizer, std::int64_t steps) {
    std::vector<StepReport> reports = optimizer.history();
    if (reports.empty()) return reports;
    const std::int64_t newest = reports.back().step;
    const std::int64_t known = std::max(newest - steps, newest >= last_reported_ ? last_reported_ : 0);
    std::erase_if(reports, [&](const StepReport& report) { return report.step <= known; });
    last_reported_ = newest;
    return reports;
  }

  MeterOptions options_;
  std::shared_ptr<detail::Device> device_;
  detail::HostCollectives ranks_;
  std::optional<detail::MetricsFile> file_;
  bool has_tried_folder_ = false;

  std::optional<double> running_since_;
  Totals totals_;
  std::int64_t steps_ = 0;
  std::int64_t all_steps_ = 0;
  std::int64_t last_reported_ = 0;
};

ThroughputMeter::ThroughputMeter(MeterOptions options, const Context& context)
    : state_(std::make_unique<State>(std::move(options), context)) {}
ThroughputMeter::ThroughputMeter(ThroughputMeter&&) noexcept = default;
ThroughputMeter& ThroughputMeter::operator=(ThroughputMeter&&) noexcept = default;
ThroughputMeter::~ThroughputMeter() = default;

std::optional<Throughput> ThroughputMeter::step(const StepWork& work, const FP8Optimizer* optimizer) {
  return state_->add(work) ? state_->report(optimizer) : std::nullopt;
}

std::optional<Throughput> ThroughputMeter::flush(const FP8Optimizer* optimizer) {
  return state_->report(optimizer);
}

void ThroughputMeter::pause() { state_->pause(); }
void ThroughputMeter::resume() { state_->resume(); }

}  // namespace fp8opt
