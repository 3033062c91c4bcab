#include "checkpoint/format/columns.h"

#include <algorithm>

namespace fp8opt::detail {
namespace {

constexpr std::int64_t kWindowBytes = std::int64_t{256} << 10;

void collect(const Column& parent, std::vector<const Column*>& needed) {
  for (const std::unique_ptr<Column>& column : parent.children) {
    if (!column->is_needed) continue;
    if (column->count != 0) needed.push_back(column.get());
    collect(*column, needed);
  }
}

}  // namespace

Column& Column::child(std::size_t position, std::string_view key, const SafetensorsReader* file) {
  if (position == children.size()) {
    Column added{key.empty() ? name + "[]" : fmt::format("{}{}{}", name, name.empty() ? "" : ".", key)};
    if (file != nullptr) added.entry = file->find(added.name);
    children.push_back(std::make_unique<Column>(std::move(added)));
  }
  return *children[position];
}

void Column::read(const SafetensorsReader& file, const char* wanted_type, void* data, std::size_t size) {
  if (bytes.size() - used < size) {
    if (entry == nullptr || entry->dtype != wanted_type)
      fail("it has no column '{}' of {}", name, wanted_type);
    window += static_cast<std::int64_t>(std::exchange(used, 0));
    bytes.resize(std::min(entry->bytes - window, kWindowBytes));
    if (bytes.size() < size) fail("the column '{}' is too short", name);
    file.read(*entry, window, bytes.data(), bytes.size());
  }
  std::memcpy(data, bytes.data() + used, size);
  used += size;
}

void write_columns(const Column& root, OutputFile& file) {
  std::vector<const Column*> columns;
  collect(root, columns);
  std::vector<SafetensorsEntry> entries;
  entries.reserve(columns.size());
  for (const Column* column : columns) entries.push_back({column->name, column->type, {column->count}});
  SafetensorsWriter writer(file, std::move(entries));
  for (const std::size_t index : writer.order()) {
    writer.append(index, columns[index]->bytes.data(), columns[index]->bytes.size());
  }
  writer.finish();
}

}  // namespace fp8opt::detail
