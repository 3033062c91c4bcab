// Which files of a model's folder are read. The order is that of from_pretrained in transformers.
#include "tools/cli/models/model_files.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "tests/checkpoint/scratch.h"
#include "tests/runtime/config/support.h"
#include "tests/tools/sparse_model.h"
#include "tools/cli/models/json_file.h"

namespace fp8opt::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class ModelFolder : public testing::Test {
 protected:
  void add_file(const std::string& name, const std::vector<std::string>& tensors) const {
    std::vector<detail::SafetensorsEntry> entries;
    entries.reserve(tensors.size());
    for (const std::string& tensor : tensors) entries.push_back({tensor, "F32", {2}});
    write_sparse_safetensors(scratch / name, entries);
  }

  void add_index(const std::map<std::string, std::string>& shard_of,
                 const std::string& name = "model.safetensors.index.json") const {
    write_file(scratch / name, nlohmann::json{{"weight_map", shard_of}}.dump());
  }

  std::vector<std::string> tensors(const std::string& name = "") const {
    std::vector<std::string> names;
    for (const auto& [tensor, entry] : cli::open_model_files(scratch / name).entries) names.push_back(tensor);
    return names;
  }

  std::string refusal(const std::string& name = "") const {
    return error_of<CheckpointError>([&] { tensors(name); });
  }

  Scratch scratch;
};

TEST_F(ModelFolder, PrefersTheConfigsFileThenTheWholeOneThenTheIndex) {
  add_file("1.safetensors", {"a"});
  add_file("2.safetensors", {"b", "unlisted"});
  add_file("stray.safetensors", {"a", "stray"});
  add_index({{"a", "1.safetensors"}, {"b", "./2.safetensors"}});
  add_index({{"stray", "stray.safetensors"}}, "consolidated.safetensors.index.json");
  EXPECT_THAT(tensors(), ElementsAre("a", "b", "unlisted"));
  EXPECT_THAT(cli::open_model_files(scratch / "").ignored, ElementsAre("stray.safetensors"));

  add_file("model.safetensors", {"whole"});
  std::filesystem::remove(scratch / "1.safetensors");
  write_file(scratch / "config.json", "damaged");
  EXPECT_THAT(tensors(), ElementsAre("whole"));

  write_file(scratch / "config.json", R"({"transformers_weights": "stray.safetensors"})");
  EXPECT_THAT(tensors(), ElementsAre("a", "stray"));
}

TEST_F(ModelFolder, ReadsFoldersThatAreNotTransformers) {
  EXPECT_TRUE(cli::open_model_files(scratch / "").paths.empty());
  add_file("consolidated.safetensors", {"copy"});
  EXPECT_THAT(tensors(), ElementsAre("copy"));
  add_file("text.safetensors", {"a"});
  add_file("unet.safetensors", {"b"});
  write_file(scratch / "._unet.safetensors", "attributes");
  EXPECT_THAT(tensors(), ElementsAre("a", "b"));
  add_index({{"a", "text.safetensors"}}, "diffusion.safetensors.index.json");
  EXPECT_THAT(tensors(), ElementsAre("a"));
  add_file("diffusion.safetensors", {"whole"});
  EXPECT_THAT(tensors(), ElementsAre("whole"));
}

TEST_F(ModelFolder, KnowsAMissingShardByTheNamesOfTheOthers) {
  add_file("model-00002-of-000003.safetensors", {"b"});
  EXPECT_THAT(refusal(), HasSubstr("lacks the shard 'model-00001-of-000003.safetensors'"));
  add_file("model-00001-of-000003.safetensors", {"a"});
  EXPECT_THAT(refusal(), HasSubstr("lacks the shard 'model-00003-of-000003.safetensors'"));
  add_file("model-00003-of-000003.safetensors", {"c"});
  EXPECT_THAT(tensors(), ElementsAre("a", "b", "c"));
  add_file("model-00000-of-000003.safetensors", {"0"});
  EXPECT_THAT(tensors(), ElementsAre("0", "a", "b", "c"));

  EXPECT_FALSE(cli::open_model_files(scratch / "").is_one_shard);
  EXPECT_TRUE(cli::open_model_files(scratch / "model-00001-of-000003.safetensors").is_one_shard);
  add_file("only-1-of-1.safetensors", {"d"});
  EXPECT_FALSE(cli::open_model_files(scratch / "only-1-of-1.safetensors").is_one_shard);
}

TEST_F(ModelFolder, NamesWhatIsMissingOrRepeated) {
  add_file("1.safetensors", {"a"});
  add_index({{"a", "1.safetensors"}, {"b", "2.safetensors"}});
  EXPECT_THAT(refusal(), HasSubstr("lists '2.safetensors'"));
  add_file("2.safetensors", {"c"});
  EXPECT_THAT(refusal(), HasSubstr("the tensor 'b' in '2.safetensors', but no shard has it"));
  add_file("2.safetensors", {"a", "b"});
  EXPECT_THAT(refusal(),
              AllOf(HasSubstr("2.safetensors' repeats the tensor 'a'"), HasSubstr("1.safetensors")));
  for (const char* text : {"", "[]", R"({"weight_map": {}})", R"({"weight_map": {"a": 1}})"}) {
    write_file(scratch / "model.safetensors.index.json", text);
    EXPECT_THAT(refusal(), HasSubstr("model.safetensors.index.json")) << text;
  }
}

TEST_F(ModelFolder, FollowsLinksButNoNameThatLeavesIt) {
  std::filesystem::create_directory(scratch / "snapshot");
  add_file("blob", {"a"});
  std::filesystem::create_symlink("../blob", scratch / "snapshot/1.safetensors");
  const std::string index = "snapshot/model.safetensors.index.json";
  for (const std::string& name :
       {std::string("../blob"), scratch / "blob", std::string("1.safetensors\0", 14)}) {
    add_index({{"a", name}}, index);
    EXPECT_THAT(refusal("snapshot"), HasSubstr("not a name inside its folder"));
  }
  add_index({{"a", "1.safetensors"}}, index);
  EXPECT_THAT(tensors("snapshot"), ElementsAre("a"));
  std::filesystem::remove(scratch / "blob");
  EXPECT_THAT(refusal("snapshot"), HasSubstr("lists '1.safetensors'"));
}

TEST_F(ModelFolder, ReadsPythonsJson) {
  write_file(scratch / "config.json", R"({"limit": [-Infinity, NaN], "NaN\"Infinity\\": Infinity})");
  std::string text = cli::json_file_text(*cli::read_json_file(scratch / "config.json"));
  std::erase_if(text, [](char each) { return each == ' ' || each == '\n'; });
  EXPECT_EQ(text, R"({"NaN\"Infinity\\":Infinity,"limit":[-Infinity,NaN]})");
}

}  // namespace
}  // namespace fp8opt::test
