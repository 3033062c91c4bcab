#include "tools/cli/command.h"

int main(int argc, char** argv) { return fp8opt::cli::run_in_terminal({argv + 1, argv + argc}); }
