#include "runtime/config/conversions.h"

namespace fp8opt {
namespace detail {

void read(const ConfigEntry& entry, std::array<double, 3>& field) {
  const std::vector<ConfigEntry> numbers = entry.list();
  if (numbers.size() != field.size()) entry.refuse("must be a list of three numbers");
  for (std::size_t index = 0; index < field.size(); ++index) field[index] = numbers[index].number();
}

Value to_value(const std::array<double, 3>& numbers) {
  return to_value(std::vector(numbers.begin(), numbers.end()));
}

}  // namespace detail

ConfigValue::ConfigValue(double number) : text_(detail::to_value(number).text) {}

}  // namespace fp8opt
