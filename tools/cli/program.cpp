// The only file that includes CLI11, which is slow to compile.
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <sstream>
#include <type_traits>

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

constexpr std::size_t kHelpWidth = 100;
constexpr std::size_t kHelpIndent = 30;  // of an option's meaning

constexpr const char* kAboutAll =
    "`fp8opt COMMAND --help` explains a command and its options. No command needs a GPU.\n\n"
    "Wherever a command reads a checkpoint, you may name a run directory, which is a folder of checkpoints "
    "called step-N. The command then reads the newest one whose manifest is undamaged. Steps count from 1, "
    "and include those that were skipped.\n\n"
    "With --json, a command prints one JSON object, which is {\"error\": \"...\"} if it failed. Otherwise "
    "\"notices\" lists its remarks. A number that is not finite is written as \"inf\", \"-inf\" or \"nan\". "
    "Logs go to stderr.\n\n"
    "Exit status:\n"
    "  0  All is well.\n"
    "  1  The input has a problem: damage, a bad setting, Inf or NaN, or a finding of doctor.\n"
    "  2  The command could not run: a wrong option, a missing path or an I/O error.";

// Turns spaces into line breaks, which CLI11 does not do by itself.
std::string wrapped(std::string text, std::size_t width) {
  std::size_t line_start = 0;
  std::size_t last_space = 0;
  for (std::size_t index = 0; index < text.size(); ++index) {
    if (text[index] == '\n') line_start = index + 1;
    if (text[index] == ' ') last_space = index;
    if (index >= line_start + width && last_space > line_start) {
      text[last_space] = '\n';
      line_start = last_space + 1;
    }
  }
  return text;
}

struct AddOption {
  CLI::App& app;
  const Option& option;

  CLI::Option* operator()(bool* flag) const { return app.add_flag(option.name, *flag, help("")); }

  CLI::Option* operator()(std::vector<std::string>* values) const {
    return app.add_option(option.name, *values, help(" May be given several times."))
        ->allow_extra_args(is_positional())
        ->option_text(placeholder("TEXT"));
  }

  template <class Value>
  CLI::Option* operator()(Value* value) const {
    const std::string usual = *value == Value{} ? "" : fmt::format(" Default: {}.", *value);
    return app.add_option(option.name, *value, help(usual))
        ->option_text(placeholder(std::is_arithmetic_v<Value> ? "NUMBER" : "TEXT"));
  }

  bool is_positional() const { return !option.name.starts_with('-'); }

  std::string help(const std::string& ending) const {
    return wrapped(option.help + ending, kHelpWidth - kHelpIndent);
  }

  std::string placeholder(const char* type) const {
    if (is_positional()) return " ";  // for an empty one, CLI11 would print its own
    return option.choices.empty() ? type : fmt::format("{{{}}}", fmt::join(option.choices, ","));
  }
};

void add_subcommand(CLI::App& program, const Subcommand& subcommand, bool& json) {
  const Usage usage = subcommand.command->usage();
  CLI::App& app = *program.add_subcommand(subcommand.name, usage.summary);
  app.footer(fmt::format("{}\n\nExamples:\n  {}", wrapped(usage.details, kHelpWidth),
                         fmt::join(usage.examples, "\n  ")));
  for (const Option& option : usage.options) {
    CLI::Option* added = std::visit(AddOption{app, option}, option.value);
    added->required(option.required);
    if (!option.choices.empty()) added->check(CLI::IsMember(option.choices));
  }
  app.add_flag("--json", json, "Print one JSON object instead of text.");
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
  program.get_formatter()->column_width(kHelpIndent);
  program.require_subcommand(0, 1);
  const auto subcommands = make_subcommands();
  for (const Subcommand& subcommand : subcommands) add_subcommand(program, subcommand, console.json);
  program.footer(wrapped(kAboutAll, kHelpWidth));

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
