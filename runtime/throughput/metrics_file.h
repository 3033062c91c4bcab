// Step reports and throughput as JSON Lines.
#pragma once

#include <fstream>
#include <string>

#include "fp8opt/throughput.h"

namespace fp8opt::detail {

class MetricsFile {
 public:
  // Opens it for appending, so that a resumed run goes on in the same file. Throws IoError.
  explicit MetricsFile(std::string path);

  // A failure is logged, once, and does not end the run.
  void append(const Throughput& throughput);

 private:
  std::string path_;
  std::ofstream file_;
};

}  // namespace fp8opt::detail
