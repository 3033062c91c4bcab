// What a command has to say, built once and printed as aligned text or as one JSON object. All text is
// escaped here, so commands pass names from files as they are.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace fp8opt::cli {

// JSON text, to be embedded as it is.
struct RawJson {
  std::string text;
};

// A value for JSON, and how it reads in a terminal.
struct Cell {
  using Value = std::variant<std::monostate, bool, std::int64_t, double, std::string, RawJson>;

  Cell() = default;
  Cell(Value json_value, std::string shown);
  Cell(std::string_view string);
  Cell(const std::string& string) : Cell(std::string_view(string)) {}
  Cell(const char* string) : Cell(std::string_view(string)) {}
  Cell(bool flag) : Cell(flag, flag ? "yes" : "no") {}
  Cell(double number);
  template <std::integral Integer>
  Cell(Integer number) : Cell(static_cast<std::int64_t>(number), std::to_string(number)) {}

  Value value;
  std::string text = "-";
};

Cell bytes_cell(std::int64_t bytes);                      // "1.50 MiB"
Cell share_cell(double share);                            // 0.125 reads "12.5%"
Cell shape_cell(const std::vector<std::int64_t>& shape);  // "[3072, 768]"
Cell list_cell(const std::vector<std::string>& texts);    // "a, b"

// In JSON, an array with an object for each row. Columns are keys such as "grad_norm".
struct Table {
  std::vector<std::string> columns;
  std::vector<std::vector<Cell>> rows{};
  std::vector<std::string> text_only{};  // columns that JSON leaves out
  std::vector<std::string> json_only{};

  // In place of `rows`, for a table that is too long to hold.
  std::size_t made_rows = 0;
  std::function<std::vector<Cell>(std::size_t)> make_row{};

  bool empty() const { return rows.empty() && made_rows == 0; }
  void for_each_row(const std::function<void(const std::vector<Cell>&)>& visit) const;
};

class Report {
 public:
  // Keys are snake_case, and read with spaces in text. Consecutive fields are aligned.
  void field(std::string key, Cell cell) { items_.push_back({std::move(key), std::move(cell), true, true}); }
  void table(std::string key, Table table) {
    items_.push_back({std::move(key), std::move(table), true, true});
  }

  // For what the two outputs say in different ways.
  void line(const std::string& text = "") { items_.push_back({"", Cell(text), true, false}); }
  void json_only(std::string key, std::variant<Cell, Table> content) {
    items_.push_back({std::move(key), std::move(content), false, true});
  }

  // A line of text, and an element of `notices`, which every JSON object has.
  void notice(const std::string& text) {
    line("notice: " + text);
    notices_.push_back(text);
  }

  std::string text() const;
  // A number that is not finite becomes the string "inf", "-inf" or "nan".
  std::string json() const;

 private:
  struct Item {
    std::string key;  // empty for a line
    std::variant<Cell, Table> content;
    bool in_text;
    bool in_json;
  };

  std::vector<Item> items_;
  std::vector<std::string> notices_;
};

}  // namespace fp8opt::cli
