// Small safetensors files for the tests of quantize and dequantize.
#pragma once

#include <gmock/gmock.h>

#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/format/safetensors.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/model.h"
#include "tests/support/scaled.h"
#include "tests/tools/run_cli.h"

namespace fp8opt::test::weights {

using testing::HasSubstr;
using Floats = std::vector<float>;

struct FileTensor {
  std::string dtype;
  Shape shape;
  Bytes bytes;

  bool operator==(const FileTensor&) const = default;
};

using Tensors = std::map<std::string, FileTensor>;

inline FileTensor f32(const Shape& shape, const Floats& values) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(values.data());
  return {"F32", shape, {bytes, bytes + values.size() * sizeof(float)}};
}

inline void save(const std::string& path, const Tensors& tensors) {
  std::vector<detail::SafetensorsEntry> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({name, tensor.dtype, tensor.shape});
  std::filesystem::remove(path);
  const auto file = detail::make_posix_file_system()->create(path);
  detail::SafetensorsWriter writer(*file, entries, {{"format", "pt"}});
  std::size_t index = 0;
  for (const auto& [name, tensor] : tensors) writer.append(index++, tensor.bytes.data(), tensor.bytes.size());
  writer.finish();
}

inline Tensors load(const std::string& path) {
  const detail::SafetensorsReader reader(*detail::make_posix_file_system(), path);
  EXPECT_EQ(reader.metadata().at("format"), "pt");
  Tensors tensors;
  for (const detail::SafetensorsEntry& entry : reader.entries()) {
    Bytes bytes(entry.bytes);
    reader.read(entry, 0, bytes.data(), bytes.size());
    tensors[entry.name] = {entry.dtype, entry.shape, bytes};
  }
  return tensors;
}

class Quantize : public testing::Test {
 protected:
  CliResult run(const std::string& command, const std::string& from, const std::string& to,
                std::vector<std::string> options = {}) const {
    options.insert(options.begin(), {command, scratch / from, scratch / to});
    return run_cli(options);
  }

  // Quantizes "in" to "out".
  Tensors quantize(const std::string& recipe, std::vector<std::string> options = {}) {
    options.insert(options.end(), {"--recipe", recipe, "--force", "--json"});
    const CliResult result = run("quantize", "in", "out", options);
    EXPECT_EQ(result.status, 0) << result.out << result.err;
    report = nlohmann::json::parse(result.out);
    return load(scratch / "out");
  }

  Tensors dequantize(const std::string& from, const std::string& dtype = "fp32") const {
    EXPECT_EQ(run("dequantize", from, "back", {"--dtype", dtype, "--force"}).status, 0);
    return load(scratch / "back");
  }

  // Also that nothing is left behind.
  void expect_refusal(const std::string& command, const std::string& from, int status,
                      const std::string& words, const std::vector<std::string>& options = {}) const {
    const auto names = names_in(scratch / "");
    const CliResult result = run(command, from, "refused", options);
    EXPECT_EQ(result.status, status) << words;
    EXPECT_THAT(result.err, HasSubstr(words));
    EXPECT_EQ(names_in(scratch / ""), names);
  }

  void save_folder(const std::string& folder, const Tensors& tensors,
                   const std::string& config = "{}") const {
    std::filesystem::remove_all(scratch / folder);
    std::filesystem::create_directory(scratch / folder);
    save(scratch / folder + "/model.safetensors", tensors);
    write_file(scratch / folder + "/config.json", config);
  }

  Scratch scratch;
  nlohmann::json report;
};

}  // namespace fp8opt::test::weights
