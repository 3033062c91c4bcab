#include "checkpoint/format/index.h"

#include <map>
#include <unordered_map>

#include "checkpoint/format/columns.h"

namespace fp8opt::detail {
namespace {

class IndexSchema : public CommonSchema {
 public:
  using CommonSchema::fields;

  static void fields(auto& field, Blob& blob) {
    field("file", blob.file);
    field("offset", blob.offset);
    field("bytes", blob.bytes);
    field("checksum", blob.checksum);
  }

  static void fields(auto& field, ArrayFormat& array) {
    field("dtype", array.dtype);
    field("scaling", array.scaling);
    field("has_scale_inv", array.has_scale_inv);
    field("storage", array.kept, Storage::none);
  }

  static void fields(auto& field, Cut& cut) {
    cut_fields(field, cut);
    field("arrays", cut.arrays);
  }

  void fields(auto& field, Piece& piece) {
    int cut = 0;
    if constexpr (!field_reads<decltype(field)>) {
      cut = numbers_.at(piece.cut.get());
      checksums_.assign(piece.checksums.begin(), piece.checksums.begin() + std::ssize(piece.cut->arrays));
    }
    field("cut", cut);
    field("file", piece.file);
    field("offset", piece.offset);
    field("scale_inv", piece.scale_inv, 1.0F);
    field("root_offset", piece.root_offset, 0.0F);
    field("checksums", checksums_);
    if constexpr (field_reads<decltype(field)>) complete(piece, cut);
  }

  void fields(auto& field, TensorRecord& tensor) {
    tensor_fields(field, tensor);
    field("group", tensor.group, 0);
    field("amax_history", tensor.amax_history);
    field("pieces", tensor.pieces);
    require_within_limits(++tensor_count_, piece_count_ += std::ssize(tensor.pieces));
  }

  // The number is there so that a rank has a required field.
  void fields(auto& field, RankRecord& rank) {
    int number = rank_count_++;
    field("rank", number);
    field("rank_data", rank.rank_data);
    field("optimizer_data", rank.optimizer_data);
  }

  void fields(auto& field, Manifest& manifest) {
    std::vector<Cut> cuts;
    if constexpr (!field_reads<decltype(field)>) cuts = number_cuts(manifest);
    field("cuts", cuts);
    if constexpr (field_reads<decltype(field)>) share(std::move(cuts));
    field("tensors", manifest.tensors);
    field("files", manifest.files);
    field("ranks", manifest.ranks);
    field("user_data", manifest.user_data);
    field("history", manifest.history);
  }

 private:
  std::vector<Cut> number_cuts(const Manifest& manifest) {
    std::vector<Cut> cuts;
    std::map<std::vector<std::int64_t>, int> by_key;
    for (const TensorRecord& tensor : manifest.tensors) {
      for (const Piece& piece : tensor.pieces) {
        if (numbers_.contains(piece.cut.get())) continue;
        const auto [known, is_new] = by_key.try_emplace(piece.cut->key(), cuts.size());
        if (is_new) cuts.push_back(*piece.cut);
        numbers_[piece.cut.get()] = known->second;
      }
    }
    return cuts;
  }

  void share(std::vector<Cut> cuts) {
    CutPool pool;
    for (Cut& cut : cuts) cuts_.push_back(pool.share(std::move(cut)));
  }

  void complete(Piece& piece, int cut) const {
    if (cut < 0 || cut >= std::ssize(cuts_)) fail("a piece has cut {} of {}", cut, cuts_.size());
    piece.cut = cuts_[cut];
    if (checksums_.size() != piece.cut->arrays.size()) {
      fail("a piece has {} checksums for {} arrays", checksums_.size(), piece.cut->arrays.size());
    }
    std::ranges::copy(checksums_, piece.checksums.begin());
  }

  std::unordered_map<const Cut*, int> numbers_;
  std::vector<std::shared_ptr<const Cut>> cuts_;
  std::vector<std::uint64_t> checksums_;
  std::int64_t tensor_count_ = 0;
  std::int64_t piece_count_ = 0;
  int rank_count_ = 0;
};

}  // namespace

void write_index(const Manifest& manifest, OutputFile& file) {
  IndexSchema schema;
  Column root;
  ColumnWriter writer(schema, root);
  schema.fields(writer, const_cast<Manifest&>(manifest));
  write_columns(root, file);
}

void read_index(std::shared_ptr<const InputFile> file, const std::string& path, Manifest& manifest) {
  const SafetensorsReader columns(std::move(file), path);
  IndexSchema schema;
  Column root;
  ColumnReader reader(schema, columns, root);
  try {
    schema.fields(reader, manifest);
  } catch (const ArgumentError& error) {
    fail<CheckpointError>("{} is malformed: {}", quote(path), error.what());
  }
}

}  // namespace fp8opt::detail
