#include <algorithm>
#include <iterator>

#include "base/enum_names.h"
#include "base/text.h"
#include "tools/cli/checkpoints/earlier.h"
#include "tools/cli/doctor/findings.h"

namespace fp8opt::cli {
namespace {

constexpr detail::EnumNames<Severity, 3> kSeverities{{"critical", "serious", "warning"}};

// Causes come first. The advice for a symptom alone could make its cause worse, so it gives way.
std::vector<Finding> ranked(Diagnosis diagnosis) {
  std::vector<Finding>& findings = diagnosis.causes;
  std::ranges::stable_sort(findings, {}, &Finding::severity);
  std::ranges::stable_sort(diagnosis.symptoms, {}, &Finding::severity);
  const auto cause = std::ranges::find_if(findings, [](const Finding& each) {
    return each.harmed_weights && each.severity != Severity::warning;
  });
  if (cause != findings.end()) {
    for (Finding& symptom : diagnosis.symptoms)
      symptom.advice =
          fmt::format("mend finding {} first, since this follows from it", cause - findings.begin() + 1);
  }
  std::ranges::move(diagnosis.symptoms, std::back_inserter(findings));
  return findings;
}

Table report_findings(const std::vector<Finding>& findings, const ExaminedRun& run, Report& report) {
  Table table{{"severity", "id", "title", "evidence", "try", "since_step", "tensors"}};
  for (const Finding& finding : findings) {
    const std::string_view severity = kSeverities.name(finding.severity);
    const Cell tensors = list_cell(finding.tensors);
    table.rows.push_back({severity, finding.id, finding.title, finding.evidence, finding.advice,
                          finding.since_step ? Cell(*finding.since_step) : Cell(), tensors});
    report.line();
    report.line(fmt::format("{}. {} ({})", table.rows.size(), finding.title, severity));
    report.line("   Evidence: " + finding.evidence + ".");
    if (finding.since_step) {
      const bool may_be_earlier =
          !run.remembers_start() && !run.steps().empty() && finding.since_step == run.steps().front().step;
      report.line(
          fmt::format("   Since: step {}{}.", *finding.since_step, may_be_earlier ? " or earlier" : ""));
    }
    if (!finding.tensors.empty()) report.line("   Most of all in: " + tensors.text + ".");
    report.line("   Try: " + finding.advice + ".");
  }
  return table;
}

// Only a new start or another checkpoint undoes harm to the weights. Otherwise this one serves.
void report_way_back(const std::vector<Finding>& findings, const ExaminedRun& run, Report& report) {
  std::optional<std::int64_t> first_harm;
  for (const Finding& finding : findings) {
    const std::int64_t step = finding.since_step.value_or(run.manifest().step());
    if (finding.harmed_weights) first_harm = std::min(step, first_harm.value_or(step));
  }
  const std::optional<std::string> path =
      first_harm ? sound_checkpoint_before(run.reader(), *first_harm) : run.reader().path();
  report.json_only("resume_from", path ? Cell(*path) : Cell());
  report.line();
  if (findings.empty()) return report.line("No findings.");
  if (!path)
    return report.line(
        fmt::format("Start again, unless you have a checkpoint from before step {}.", *first_harm));
  report.line(
      first_harm ? fmt::format("Go back to {}, the last sound checkpoint before step {}.", *path, *first_harm)
                 : "The weights are unharmed, so the run can go on from this checkpoint.");
  report.line("Load it with keep_settings, or else its saved settings win over your new ones.");
}

class DoctorCommand final : public Command {
 public:
  Usage usage() override {
    return {
        "Find out why a run diverged or stalled, and which checkpoint to go back to",
        {path_option(path_)},
        "It lists causes first, and then symptoms. A finding has its evidence, the step at which it began, "
        "the tensors that it affects most, and a setting to try. The exit status is 1 if there is any "
        "finding.\n\n"
        "It recognizes a learning rate that is too high or too low, a missing warmup, a bad batch, a wrong "
        "eps, weight decay or loss scale, a schedule that is stuck, and a run that has stalled. It cannot "
        "see overfitting, or a fault in the model or the data that leaves the gradients looking normal.\n\n"
        "It finds more if the training loop calls report_loss, keeps several checkpoints with keep_last, and "
        "sets tensor_norm_history, or tensor_norms=True in PyTorch.",
        {"fp8opt doctor run"}};
  }

  ExitCode run(Report& report) override {
    const auto reader = open_checkpoint(path_);
    const ExaminedRun run(*reader);
    Diagnosis diagnosis;
    for (const auto examine : {examine_settings, examine_rate, examine_skips, examine_norms, examine_state})
      examine(run, diagnosis);
    const std::vector<Finding> findings = ranked(diagnosis);

    name_input(*reader, report);
    report.field("steps_examined", run.steps().size());
    report.json_only("findings", report_findings(findings, run, report));
    report_way_back(findings, run, report);
    for (const std::string& notice : diagnosis.notices) report.notice(notice);
    if (run.steps().empty())
      report.notice("the checkpoint remembers no steps, so only its state was examined");
    if (!run.steps().empty() && losses_of(run.steps()).empty())
      report.notice("the loop reported no loss, without which some divergences go unseen; see report_loss");
    return findings.empty() ? ExitCode::fine : ExitCode::problem;
  }

 private:
  std::string path_;
};

}  // namespace

std::unique_ptr<Command> make_doctor_command() { return std::make_unique<DoctorCommand>(); }

}  // namespace fp8opt::cli
