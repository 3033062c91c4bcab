#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "tools/cli/quantize/convert.h"

namespace fp8opt::cli {
namespace {

class DequantizeCommand final : public Command {
 public:
  Usage usage() override {
    Usage usage{"Write a quantized model's FP8 and FP4 weights in bf16 or fp32", arguments_.options(),
                "It reads FP8 with a scale for each tensor, row or block, and NVFP4. Other tensors stay as "
                "they are.\n"
                "From a model's folder it writes a folder, without the quantization_config.\n\n"
                "Example: fp8opt dequantize model-fp8 model-bf16 --dtype bf16"};
    usage.options.push_back(
        {"--dtype", &dtype_, "The format of the decoded weights", false, {"bf16", "fp32", "f32"}});
    return usage;
  }

  ExitCode run(Report& report) override {
    const auto cpu = detail::make_cpu_device({});
    const Model model = open_model(arguments_.input, arguments_.unscaled, cpu);
    const WeightLayout wide{{dtype_ == "bf16" ? DType::bf16 : DType::f32}};
    std::vector<Conversion> conversions;
    conversions.reserve(model.tensors.size());
    for (const ModelTensor& tensor : model.tensors) {
      conversions.push_back(tensor.raw ? Conversion{&tensor, std::nullopt, "not quantized"}
                                       : Conversion{&tensor, wide});
    }
    const std::int64_t decoded = std::ranges::count(conversions, "", &Conversion::note);
    report.field("decoded_tensors", {decoded, fmt::format("{} of {}", decoded, conversions.size())});
    convert(arguments_, model, conversions, nullptr, *cpu, report);
    return ExitCode::fine;
  }

 private:
  ConvertArguments arguments_;
  std::string dtype_ = "bf16";
};

}  // namespace

std::unique_ptr<Command> make_dequantize_command() { return std::make_unique<DequantizeCommand>(); }

}  // namespace fp8opt::cli
