// A run's history as a picture. The steps are not empty, and each function returns lines of text.
#pragma once

#include <string>
#include <vector>

#include "fp8opt/report.h"

namespace fp8opt::cli {

std::vector<std::string> terminal_chart(const std::vector<StepReport>& steps, int width);
std::vector<std::string> svg_chart(const std::vector<StepReport>& steps);

}  // namespace fp8opt::cli
