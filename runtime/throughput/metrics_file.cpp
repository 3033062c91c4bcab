#include "runtime/throughput/metrics_file.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <filesystem>
#include <system_error>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/manifest.h"
#include "runtime/config/conversions.h"

namespace fp8opt::detail {
namespace {

// JSON has no infinity.
Value finite_or_null(double number) { return std::isfinite(number) ? to_value(number) : Value{}; }

// A model may have a million tensors, and then the largest norms tell the most.
constexpr std::size_t kMostNormsInLine = 1024;

void put_tensor_norms(Value& line, std::vector<std::pair<std::string, double>> norms) {
  const std::size_t left_out = norms.size() - std::min(norms.size(), kMostNormsInLine);
  if (left_out != 0) {
    std::ranges::stable_sort(norms, std::greater<>(), [](const std::pair<std::string, double>& each) {
      return std::isnan(each.second) ? HUGE_VAL : each.second;
    });
    norms.resize(kMostNormsInLine);
  }
  Value object{Value::Kind::object};
  for (const auto& [name, norm] : norms)
    object.items.emplace_back(finite_or_null(norm)).key = printable(name);
  line.put("tensor_norms", std::move(object));
  if (left_out != 0) line.put("tensor_norms_left_out", to_value(left_out));
}

std::string line_of(const StepReport& report) {
  Value line;
  line.put("kind", to_value("step"));
  line.put("step", to_value(report.step));
  line.put("skipped", to_value(report.skipped));
  line.put("grad_norm", finite_or_null(report.grad_norm));
  line.put("dense_norm", finite_or_null(report.dense_norm));
  line.put("expert_norm", finite_or_null(report.expert_norm));
  line.put("clip_factor", finite_or_null(report.clip_factor));
  line.put("loss_scale", finite_or_null(report.loss_scale));
  line.put("lr", finite_or_null(report.lr));
  if (report.skipped) line.put("skip_reason", to_value(name_of(report.skip_reason)));
  if (!report.overflow_parameter.empty()) {
    line.put("overflow_parameter", to_value(printable(report.overflow_parameter)));
    line.put("overflow_rank", to_value(report.overflow_rank));
  }
  if (report.loss) line.put("loss", finite_or_null(*report.loss));
  if (!report.tensor_norms.empty()) put_tensor_norms(line, report.tensor_norms);
  return json_text(line);
}

std::string line_of(const Throughput& throughput) {
  Value line;
  line.put("kind", to_value("throughput"));
  line.put("step", to_value(throughput.step));
  line.put("steps", to_value(throughput.steps));
  line.put("seconds", finite_or_null(throughput.seconds));
  line.put("steps_per_second", finite_or_null(throughput.steps_per_second));
  line.put("tokens_per_second", finite_or_null(throughput.tokens_per_second));
  line.put("flops_per_second", finite_or_null(throughput.flops_per_second));
  line.put("mfu", finite_or_null(throughput.mfu.value_or(NAN)));
  line.put("hfu", finite_or_null(throughput.hfu.value_or(NAN)));
  return json_text(line);
}

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

MetricsFile::MetricsFile(std::string path) : path_(std::move(path)) {
  file_.rdbuf()->pubsetbuf(nullptr, 0);  // a forked child would write what a buffer holds a second time
  file_.open(path_, std::ios::app);
  if (!file_) fail<IoError>("cannot append to {}: {}", quote(path_), last_error());
  // A run that was killed may have left half a line.
  if (!std::filesystem::is_regular_file(path_)) return;
  if (std::ifstream earlier(path_); earlier.seekg(-1, std::ios::end) && earlier.get() != '\n') file_ << '\n';
}

void MetricsFile::append(const Throughput& throughput) {
  if (!file_) return;
  std::string lines;
  for (const StepReport& report : throughput.reports) lines += line_of(report) + '\n';
  file_ << lines + line_of(throughput) + '\n';
  if (!file_) log_warning(fmt::format("no more metrics go to {}: {}", quote(path_), last_error()));
}

}  // namespace fp8opt::detail
