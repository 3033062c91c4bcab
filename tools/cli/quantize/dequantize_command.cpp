#include "tools/cli/quantize/convert.h"

namespace fp8opt::cli {
namespace {

class DequantizeCommand final : public Command {
 public:
  Usage usage() override {
    Usage usage{"Write a quantized model's FP8 and FP4 weights in bf16 or fp32", arguments_.options(),
                "It reads every layout that `fp8opt quantize` writes. Other tensors stay as they are.\n\n"
                "Example: fp8opt dequantize model-fp8.safetensors model.safetensors --dtype bf16"};
    usage.options.push_back(
        {"--dtype", &dtype_, "The format of the decoded weights", false, {"bf16", "fp32", "f32"}});
    return usage;
  }

  ExitCode run(Report& report) override {
    const auto cpu = detail::make_cpu_device({});
    const Model model = open_model(arguments_.input, cpu);
    const TensorFormat wide{dtype_ == "bf16" ? DType::bf16 : DType::f32};
    std::vector<Conversion> conversions;
    for (const ModelTensor& tensor : model.tensors) {
      const bool is_narrow = tensor.dtype && detail::format_of(*tensor.dtype).bits < 16;
      const bool stays = tensor.raw && !is_narrow;
      conversions.push_back(stays ? Conversion{&tensor, std::nullopt, "not quantized"}
                                  : Conversion{&tensor, wide});
    }
    convert(arguments_, model, conversions, *cpu, report);
    return ExitCode::fine;
  }

 private:
  ConvertArguments arguments_;
  std::string dtype_ = "bf16";
};

}  // namespace

std::unique_ptr<Command> make_dequantize_command() { return std::make_unique<DequantizeCommand>(); }

}  // namespace fp8opt::cli
