#include "tools/cli/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace fp8opt::cli {
namespace {

using Json = nlohmann::ordered_json;

struct TextCell {
  std::string text;
  bool is_number = false;
};
using TextRow = std::vector<TextCell>;

TextCell label(std::string key) {
  std::replace(key.begin(), key.end(), '_', ' ');
  return {detail::printable(key)};
}

TextCell shown(const Cell& cell) {
  return {detail::printable(cell.text),
          std::holds_alternative<std::int64_t>(cell.value) || std::holds_alternative<double>(cell.value)};
}

using VisitRow = std::function<void(const TextRow&)>;

// A column that holds any number is aligned to the right.
void append_aligned(std::string& text, const std::function<void(const VisitRow&)>& for_each_row) {
  std::vector<std::size_t> widths;
  std::vector<bool> numeric;
  for_each_row([&](const TextRow& row) {
    widths.resize(std::max(widths.size(), row.size()));
    numeric.resize(widths.size());
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], detail::character_count(row[column].text));
      numeric[column] = numeric[column] || row[column].is_number;
    }
  });
  for_each_row([&](const TextRow& row) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - detail::character_count(row[column].text), ' ');
      line += (numeric[column] ? padding + row[column].text : row[column].text + padding) + "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  });
}

void append_fields(std::string& text, const std::vector<TextRow>& fields) {
  append_aligned(text, [&](const VisitRow& visit) { std::ranges::for_each(fields, visit); });
}

void append_table(std::string& text, const Table& table) {
  std::vector<std::size_t> columns;
  TextRow header;
  for (std::size_t column = 0; column < table.columns.size(); ++column) {
    if (std::ranges::count(table.json_only, table.columns[column]) != 0) continue;
    columns.push_back(column);
    header.push_back(label(table.columns[column]));
  }
  append_aligned(text, [&](const VisitRow& visit) {
    visit(header);
    table.for_each_row([&](const std::vector<Cell>& cells) {
      TextRow row;
      for (const std::size_t column : columns) {
        if (column < cells.size()) row.push_back(shown(cells[column]));
      }
      visit(row);
    });
  });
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
};

// As the value would stand in a document that is dumped whole, at this depth.
void append_json(std::string& text, const Json& value, int depth) {
  for (const char character : value.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace)) {
    text += character;
    if (character == '\n') text.append(2 * depth, ' ');
  }
}

void append_json(std::string& text, const Table& table) {
  const char* before = "[\n    ";
  table.for_each_row([&](const std::vector<Cell>& row) {
    Json object = Json::object();
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string& key = table.columns.at(column);
      if (std::ranges::count(table.text_only, key) == 0) object[key] = ToJson{}(row[column]);
    }
    text += std::exchange(before, ",\n    ");
    append_json(text, object, 2);
  });
  text += table.empty() ? "[]" : "\n  ]";
}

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

void Table::for_each_row(const std::function<void(const std::vector<Cell>&)>& visit) const {
  std::ranges::for_each(rows, visit);
  for (std::size_t row = 0; row < made_rows; ++row) visit(make_row(row));
}

std::string Report::text() const {
  std::string text;
  std::vector<TextRow> fields;
  bool after_table = false;
  for (const Item& item : items_) {
    const auto* table = std::get_if<Table>(&item.content);
    if (!item.in_text || (table != nullptr && table->empty())) continue;
    if (table != nullptr || item.key.empty()) append_fields(text, std::exchange(fields, {}));
    if ((after_table || table != nullptr) && !text.empty() && !text.ends_with("\n\n")) text += '\n';
    after_table = table != nullptr;

    if (table != nullptr) {
      append_table(text, *table);
    } else if (const TextCell cell = shown(std::get<Cell>(item.content)); !item.key.empty()) {
      fields.push_back({label(item.key), {cell.text}});
    } else if (!cell.text.empty() || !text.ends_with("\n\n")) {
      text += cell.text + '\n';
    }
  }
  append_fields(text, fields);
  return text;
}

// A row at a time, because a tree of a large model's tensors takes ten times the room of its text.
std::string Report::json() const {
  std::string text = "{";
  for (const Item& item : items_) {
    if (!item.in_json) continue;
    text += fmt::format("\n  {}: ", Json(item.key).dump());
    if (const auto* table = std::get_if<Table>(&item.content)) {
      append_json(text, *table);
    } else {
      append_json(text, ToJson{}(std::get<Cell>(item.content)), 1);
    }
    text += ',';
  }
  text += "\n  \"notices\": ";
  append_json(text, notices_, 1);
  text += "\n}\n";
  return text;
}

}  // namespace fp8opt::cli
