#include <utility>

#include "base/text.h"
#include "fp8opt/config.h"
#include "tools/cli/command.h"
#include "tools/cli/config/assignments.h"
#include "tools/cli/config/cells.h"
#include "tools/cli/option_range.h"

namespace fp8opt::cli {
namespace {

class ConfigCommand : public Command {
 public:
  Usage usage() override {
    return {"Show the settings that a DeepSpeed file gives, and where each comes from",
            {{"FILE", &path_, "A DeepSpeed configuration file, such as ds_config.json.", true},
             assignments_option(assignments_),
             {"--recipe", &recipe_,
              "Start from this precision recipe, one of those that `fp8opt recipes` lists. Values that the "
              "file sets win over the recipe's. Default: the file's recipe, if it names one."},
             {"--ranks", &ranks_,
              "The number of data-parallel ranks, which the batch sizes depend on. Default: the number that "
              "the file's batch sizes imply, or else 1."}},
            "It reads the file as a training run would, so it finds mistakes before the run starts. The exit "
            "status is 1 if a setting is wrong or not supported.",
            {"fp8opt config ds_config.json --set bf16.enabled=true --set optimizer.params.lr=3e-4"}};
  }

  ExitCode run(Report& report) override {
    const ResolvedConfig resolved = ResolvedConfig::from_file(path_, options());
    Table settings{{"setting", "value", "origin"}};
    std::vector<std::string> long_values;
    for (const ResolvedConfig::Setting& setting : resolved.settings) {
      Cell value = setting_cell(setting.value);
      if (value.text.size() > kWidestValue)
        long_values.push_back(setting.name + " is " + std::exchange(value.text, "(below)"));
      settings.rows.push_back({setting.name, value, setting.origin});
    }
    report.table("settings", std::move(settings));
    for (const std::string& line : long_values) report.line(line);

    for (const std::string& notice : resolved.notices) report.notice(notice);
    report.json_only("config", Cell(RawJson{resolved.config.to_json()}, ""));
    return ExitCode::fine;
  }

 private:
  // A list of groups or patterns would push every origin off the screen.
  static constexpr std::size_t kWidestValue = 60;

  ConfigOptions options() const {
    require_option_in_range("--ranks", ranks_, 0);
    ConfigOptions result;
    result.data_parallel_size = static_cast<int>(ranks_);
    if (!recipe_.empty()) result.overrides["fp8opt.recipe"] = recipe_;
    add_assignments(assignments_, result);
    return result;
  }

  std::string path_;
  std::vector<std::string> assignments_;
  std::string recipe_;
  std::int64_t ranks_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_config_command() { return std::make_unique<ConfigCommand>(); }

}  // namespace fp8opt::cli
