// What a subcommand is. To add one, derive a class from Command in a folder below this one, declare the
// function that makes it here, and give it a name in the table in program.cpp.
#pragma once

#include <cstdint>
#include <memory>
#include <ostream>
#include <string>
#include <variant>
#include <vector>

#include "tools/cli/report.h"

namespace fp8opt::cli {

// A ConfigError or CheckpointError that leaves run() is a `problem`, and any other exception `cannot_run`.
enum class ExitCode : std::uint8_t { fine = 0, problem = 1, cannot_run = 2 };

struct Option {
  std::string name;  // "--sort" or "-n,--top"; without a dash, such as "PATH", it is positional
  // A bool is a flag, and a vector may be given many times. What it holds at first is the default, which
  // --help adds by itself unless it is zero or empty; `help` then has to say what happens without the option.
  std::variant<bool*, std::int64_t*, double*, std::string*, std::vector<std::string>*> value;
  std::string help;
  bool required = false;
  std::vector<std::string> choices{};
};

struct Usage {
  std::string summary;                // one line
  std::vector<Option> options;        // --json is added to every command
  std::string details;                // paragraphs, which --help wraps
  std::vector<std::string> examples;  // whole command lines
};

class Command {
 public:
  virtual ~Command() = default;

  // The options point into the command.
  virtual Usage usage() = 0;

  // The report is printed afterwards, as text or as JSON.
  virtual ExitCode run(Report& report) = 0;
};

std::unique_ptr<Command> make_bench_command();
std::unique_ptr<Command> make_config_command();
std::unique_ptr<Command> make_convert_command();
std::unique_ptr<Command> make_dequantize_command();
std::unique_ptr<Command> make_diff_command();
std::unique_ptr<Command> make_doctor_command();
std::unique_ptr<Command> make_export_command();
std::unique_ptr<Command> make_history_command();
std::unique_ptr<Command> make_import_command();
std::unique_ptr<Command> make_inspect_command();
std::unique_ptr<Command> make_plan_command();
std::unique_ptr<Command> make_quantize_command();
std::unique_ptr<Command> make_recipes_command();
std::unique_ptr<Command> make_stats_command();
std::unique_ptr<Command> make_verify_command();

// The whole program, less its name in `arguments`.
ExitCode run_program(const std::vector<std::string>& arguments, std::ostream& out, std::ostream& err);

// The same on the standard streams, where it also sends the log. Returns the exit status.
int run_in_terminal(const std::vector<std::string>& arguments);

}  // namespace fp8opt::cli
