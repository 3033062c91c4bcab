#include <algorithm>
#include <iterator>

#include "base/enum_names.h"
#include "base/text.h"
#include "tools/cli/checkpoints/findings.h"

namespace fp8opt::cli {
namespace {

constexpr detail::EnumNames<Severity, 3> kSeverities{{"critical", "serious", "warning"}};

class DoctorCommand final : public Command {
 public:
  Usage usage() override {
    return {
        "Look for the reasons that a run diverged or stalled",
        {path_option(path_)},
        "It ranks what it finds, each with its evidence and a setting to try, and exits with 1 if it finds\n"
        "anything. It looks for a collapsing loss scale, one tensor behind most overflows, frequent skips "
        "or\n"
        "spikes, a runaway norm, constant clipping, drifted replicas, values that are not finite, updates\n"
        "below the master's resolution, and v at zero beside a live m."};
  }

  ExitCode run(Report& report) override {
    const auto reader = open_checkpoint(path_);
    const Manifest& manifest = reader->manifest();
    const Config config = saved_config(manifest);
    verify_all(*reader, show_progress);
    std::vector<Finding> findings = history_findings(manifest, config);
    std::ranges::copy(state_findings(*reader, config), std::back_inserter(findings));
    std::ranges::stable_sort(findings, {}, &Finding::severity);

    name_input(*reader, report);
    report.field("steps_examined", manifest.history.size());
    Table table{{"severity", "id", "title", "evidence", "try"}};
    for (const Finding& finding : findings) {
      const std::string_view severity = kSeverities.name(finding.severity);
      table.rows.push_back({severity, finding.id, finding.title, finding.evidence, finding.advice});
      report.line();
      report.line(fmt::format("{}. {} ({})", table.rows.size(), finding.title, severity));
      report.line("   Evidence: " + finding.evidence + ".");
      report.line("   Try: " + finding.advice + ".");
    }
    report.json_only("findings", std::move(table));
    if (!findings.empty()) return ExitCode::problem;
    report.line();
    report.line("No findings.");
    return ExitCode::fine;
  }

 private:
  std::string path_;
};

}  // namespace

std::unique_ptr<Command> make_doctor_command() { return std::make_unique<DoctorCommand>(); }

}  // namespace fp8opt::cli
