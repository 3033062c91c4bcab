#pragma once

#include <vector>

#include "tools/cli/quantize/weights_file.h"
#include "tools/cli/report.h"

namespace fp8opt::cli {

// The sizes, the worst tensors, and why others were left alone. Only the JSON has a row for every tensor.
void report_conversions(const std::vector<WrittenFile>& files, Report& report);

}  // namespace fp8opt::cli
