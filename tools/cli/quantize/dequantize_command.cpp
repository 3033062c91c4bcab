#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "tools/cli/quantize/convert.h"

namespace fp8opt::cli {
namespace {

class DequantizeCommand final : public Command {
 public:
  Usage usage() override {
    return {"Write a quantized model's FP8 and FP4 weights in bf16 or fp32",
            arguments_.options_with({{"--dtype",
                                      &dtype_,
                                      "The number format of the decoded weights. fp32 and f32 are the same.",
                                      false,
                                      {"bf16", "fp32", "f32"}}}),
            "It decodes E4M3, E5M2 and NVFP4 weights, and copies the other tensors. From a model's folder it "
            "writes a folder that transformers loads, without the quantization_config.\n\n"
            "A weight's scale may be called weight_scale_inv, weight_scale, scale_weight, qscale_weight or "
            "scale, and may be in any shard. It may cover the tensor, a row, a column or a block, whose size "
            "comes from config.json or else from the shapes. The scales of activations are dropped.\n\n"
            "The exit status is 1 if a shard, a tensor or a scale is missing, and for formats that it cannot "
            "decode: GPTQ, AWQ, bitsandbytes, MXFP4, and any with zero points.",
            {"fp8opt dequantize model-fp8 model-bf16",
             "fp8opt dequantize model-fp8 model.safetensors --dtype fp32"}};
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
