#include "tools/cli/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "tensor/text.h"

namespace fp8opt::cli {
namespace {

using Json = nlohmann::ordered_json;

struct TextCell {
  std::string text;
  bool is_number = false;
};
using TextRows = std::vector<std::vector<TextCell>>;

TextCell label(std::string key) {
  std::replace(key.begin(), key.end(), '_', ' ');
  return {detail::printable(key)};
}

TextCell shown(const Cell& cell) {
  return {detail::printable(cell.text),
          std::holds_alternative<std::int64_t>(cell.value) || std::holds_alternative<double>(cell.value)};
}

std::size_t width_of(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

// A column that holds any number is aligned to the right.
std::string aligned(const TextRows& rows) {
  std::vector<std::size_t> widths;
  std::vector<bool> numeric;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    numeric.resize(widths.size());
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], width_of(row[column].text));
      numeric[column] = numeric[column] || row[column].is_number;
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - width_of(row[column].text), ' ');
      line += (numeric[column] ? padding + row[column].text : row[column].text + padding) + "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string table_text(const Table& table) {
  TextRows rows(1 + table.rows.size());
  for (std::size_t column = 0; column < table.columns.size(); ++column) {
    if (std::ranges::count(table.json_only, table.columns[column]) != 0) continue;
    rows[0].push_back(label(table.columns[column]));
    for (std::size_t row = 0; row < table.rows.size(); ++row) {
      if (column < table.rows[row].size()) rows[1 + row].push_back(shown(table.rows[row][column]));
    }
  }
  return aligned(rows);
}

struct ToJson {
  Json operator()(std::monostate /*none*/) const { return nullptr; }
  Json operator()(bool flag) const { return flag; }
  Json operator()(std::int64_t number) const { return number; }
  Json operator()(const std::string& text) const { return text; }
  Json operator()(const RawJson& raw) const { return Json::parse(raw.text); }
  Json operator()(const Cell& cell) const { return std::visit(*this, cell.value); }

  Json operator()(double number) const {
    if (std::isnan(number)) return "nan";
    if (std::isinf(number)) return number > 0 ? "inf" : "-inf";
    return number;
  }

  Json operator()(const Table& table) const {
    Json rows = Json::array();
    for (const auto& row : table.rows) {
      Json& object = rows.emplace_back(Json::object());
      for (std::size_t column = 0; column < row.size(); ++column) {
        const std::string& key = table.columns.at(column);
        if (std::ranges::count(table.text_only, key) == 0) object[key] = (*this)(row[column]);
      }
    }
    return rows;
  }
};

}  // namespace

Cell::Cell(Value json_value, std::string shown) : value(std::move(json_value)), text(std::move(shown)) {}

Cell::Cell(std::string_view string) : value(std::string(string)), text(string) {}

Cell::Cell(double number) : value(number) {
  const bool whole = std::abs(number) < 1e9 && number == std::floor(number);
  text = whole ? fmt::format("{:.0f}", number) : fmt::format("{:.4g}", number);
}

Cell bytes_cell(std::int64_t bytes) { return {bytes, detail::bytes_text(static_cast<double>(bytes))}; }

Cell share_cell(double share) { return {share, fmt::format("{:.3g}%", 100 * share)}; }

Cell shape_cell(const std::vector<std::int64_t>& shape) {
  const std::string text = detail::shape_text(shape);
  return {RawJson{text}, text};
}

Cell list_cell(const std::vector<std::string>& texts) {
  return {RawJson{Json(texts).dump(-1, ' ', true, Json::error_handler_t::replace)},
          fmt::format("{}", fmt::join(texts, ", "))};
}

std::string Report::text() const {
  std::string text;
  TextRows fields;
  bool after_table = false;
  for (const Item& item : items_) {
    const auto* table = std::get_if<Table>(&item.content);
    if (!item.in_text || (table != nullptr && table->rows.empty())) continue;
    if (table != nullptr || item.key.empty()) text += aligned(std::exchange(fields, {}));
    if ((after_table || table != nullptr) && !text.empty() && !text.ends_with("\n\n")) text += '\n';
    after_table = table != nullptr;

    if (table != nullptr) {
      text += table_text(*table);
    } else if (const TextCell cell = shown(std::get<Cell>(item.content)); !item.key.empty()) {
      fields.push_back({label(item.key), {cell.text}});
    } else if (!cell.text.empty() || !text.ends_with("\n\n")) {
      text += cell.text + '\n';
    }
  }
  return text + aligned(fields);
}

std::string Report::json() const {
  Json object = Json::object();
  for (const Item& item : items_) {
    if (item.in_json) object[item.key] = std::visit(ToJson{}, item.content);
  }
  object["notices"] = notices_;
  return object.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

}  // namespace fp8opt::cli
