// The only file that includes CLI11, which is slow to compile.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <sstream>

#include "base/text.h"
#include "checkpoint/io/reader.h"
#include "tools/cli/command.h"

namespace fp8opt::cli {
namespace {

struct Subcommand {
  std::string name;
  std::unique_ptr<Command> command;
};

// In the order of --help.
auto make_subcommands() {
  return std::to_array<Subcommand>({
      {"bench", make_bench_command()},
      {"config", make_config_command()},
      {"convert", make_convert_command()},
      {"dequantize", make_dequantize_command()},
      {"diff", make_diff_command()},
      {"doctor", make_doctor_command()},
      {"export", make_export_command()},
      {"history", make_history_command()},
      {"import", make_import_command()},
      {"inspect", make_inspect_command()},
      {"plan", make_plan_command()},
      {"quantize", make_quantize_command()},
      {"recipes", make_recipes_command()},
      {"stats", make_stats_command()},
      {"verify", make_verify_command()},
  });
}

struct AddOption {
  CLI::App& app;
  const Option& option;

  CLI::Option* operator()(bool* flag) const { return app.add_flag(option.name, *flag, option.help); }

  CLI::Option* operator()(std::vector<std::string>* values) const {
    const bool positional = !option.name.starts_with('-');
    return app.add_option(option.name, *values, option.help)->allow_extra_args(positional);
  }

  template <class Value>
  CLI::Option* operator()(Value* value) const {
    CLI::Option* added = app.add_option(option.name, *value, option.help);
    return *value == Value{} ? added : added->capture_default_str();
  }
};

void add_subcommand(CLI::App& program, const Subcommand& subcommand, bool& json) {
  const Usage usage = subcommand.command->usage();
  CLI::App& app = *program.add_subcommand(subcommand.name, usage.summary);
  app.footer(usage.details);
  for (const Option& option : usage.options) {
    CLI::Option* added = std::visit(AddOption{app, option}, option.value);
    added->required(option.required);
    if (!option.choices.empty()) added->check(CLI::IsMember(option.choices));
  }
  app.add_flag("--json", json, "Print one JSON object");
}

struct Console {
  std::ostream& out;
  std::ostream& err;
  bool json = false;

  ExitCode fail(const std::string& message, ExitCode code) const {
    std::istringstream lines(message);
    err << "fp8opt: ";
    for (std::string line; std::getline(lines, line);) err << detail::printable(line) << '\n';
    if (json) {
      Report report;
      report.field("error", message);
      out << report.json();
    }
    return code;
  }
};

ExitCode run_command(Command& command, const Console& console) {
  try {
    Report report;
    const ExitCode code = detail::reading_again_if_replaced([&] { return command.run(report = Report()); });
    console.out << (console.json ? report.json() : report.text()) << std::flush;
    return console.out ? code : console.fail("cannot write the output", ExitCode::cannot_run);
  } catch (const ConfigError& error) {
    return console.fail(error.what(), ExitCode::problem);
  } catch (const CheckpointError& error) {
    return console.fail(error.what(), ExitCode::problem);
  } catch (const std::exception& error) {
    return console.fail(error.what(), ExitCode::cannot_run);
  }
}

}  // namespace

ExitCode run_program(const std::vector<std::string>& arguments, std::ostream& out, std::ostream& err) {
  Console console{out, err};
  CLI::App program("Plans low-precision training runs, and explains, checks and converts their checkpoints.",
                   "fp8opt");
  program.set_version_flag("--version", "fp8opt " FP8OPT_VERSION_TEXT);
  program.require_subcommand(0, 1);
  const auto subcommands = make_subcommands();
  for (const Subcommand& subcommand : subcommands) add_subcommand(program, subcommand, console.json);
  program.footer("Exit status: 0 fine, 1 found a problem in the input, 2 could not run.");

  try {
    program.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    program.exit(request, out, err);
    return ExitCode::fine;
  } catch (const CLI::ParseError& error) {
    console.json = std::find(arguments.begin(), arguments.end(), "--json") != arguments.end();
    return console.fail(fmt::format("{}; try --help", error.what()), ExitCode::cannot_run);
  }
  for (const Subcommand& subcommand : subcommands) {
    if (program.got_subcommand(subcommand.name)) return run_command(*subcommand.command, console);
  }
  err << program.help();
  return ExitCode::cannot_run;
}

}  // namespace fp8opt::cli
