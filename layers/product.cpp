#include "layers/product.h"

#include "base/text.h"

namespace fp8opt::detail {

std::string text_of(const Product& product) {
  const auto operand_text = [](const Operand& operand) {
    return fmt::format("{} x {} {}", operand.outer(), operand.depth(), name_of(operand.tensor.dtype));
  };
  return fmt::format("a {} matrix times a {} one, giving {}{}", operand_text(product.left),
                     operand_text(product.right), name_of(product.result.dtype),
                     product.bias.empty() ? "" : " with a bias");
}

}  // namespace fp8opt::detail
