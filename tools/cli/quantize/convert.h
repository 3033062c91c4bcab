// Writes a converted model, as one file or as a folder like its input.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/command.h"
#include "tools/cli/quantize/conversion.h"

namespace fp8opt::cli {

// What both directions take.
struct ConvertArguments {
  std::string input;
  std::string output;
  bool force = false;
  bool unscaled = false;

  // The options for these, followed by the command's own.
  std::vector<Option> options_with(const std::vector<Option>& own);

  // Throws ArgumentError if the output must be a folder and the model has no config.json for it.
  bool writes_folder(const Model& model) const;
};

// The output appears only when it is whole. `quantization` goes into a folder's config.json, unless it is
// null.
void convert(const ConvertArguments& arguments, const Model& model,
             const std::vector<Conversion>& conversions, const nlohmann::json& quantization,
             detail::Device& cpu, Report& report);

}  // namespace fp8opt::cli
