#include "checkpoint/format/version1.h"

#include <algorithm>

#include "checkpoint/format/json_fields.h"

namespace fp8opt::detail {
namespace {

struct OldArray {
  ArrayFormat format;
  std::optional<float> scale_inv;
  KeyedBlob codes;
  std::optional<KeyedBlob> scales;
};

struct OldPiece {
  Cut cut;
  std::vector<OldArray> arrays;
};

struct OldTensor {
  TensorRecord record;
  std::string group;
  std::optional<KeyedBlob> amax_history;
  std::vector<OldPiece> pieces;
};

struct OldRank {
  std::optional<KeyedBlob> rank_data;
  std::optional<KeyedBlob> optimizer_data;
};

struct OldManifest {
  std::string optimizer;
  std::vector<SlotRecord> slots;
  std::optional<KeyedBlob> user_data;
  std::vector<OldRank> ranks;
  std::vector<OldTensor> tensors;
};

struct Version1Schema : CommonSchema {
  using CommonSchema::fields;

  static void fields(auto& field, KeyedBlob& blob) {
    field("file", blob.file);
    field("key", blob.key);
    field("bytes", blob.bytes);
    field("checksum", blob.checksum);
  }

  static void fields(auto& field, OldArray& array) {
    field("dtype", array.format.dtype);
    field("scaling", array.format.scaling, Scaling::tensor_pow2);
    field("scale_inv", array.scale_inv);
    field("codes", array.codes);
    field("scales", array.scales);
  }

  static void fields(auto& field, OldPiece& piece) {
    cut_fields(field, piece.cut);
    field("arrays", piece.arrays);
  }

  static void fields(auto& field, OldTensor& tensor) {
    tensor_fields(field, tensor.record);
    field("group", tensor.group, {});
    field("amax_history", tensor.amax_history);
    field("pieces", tensor.pieces);
  }

  static void fields(auto& field, GroupRecord& group) {
    field("name", group.name);
    rate_fields(field, group.hyperparameters);
  }

  static void fields(auto& field, OldRank& rank) {
    field("rank_data", rank.rank_data);
    field("optimizer_data", rank.optimizer_data);
  }

  static void fields(auto& field, OldManifest& old, Manifest& manifest) {
    EmbeddedJson config{manifest.config};
    field("applied_steps", manifest.counts.applied);
    field("skipped_steps", manifest.counts.skipped);
    field("optimizer", old.optimizer);
    field("optimizer_state", manifest.optimizer_state);
    field("finite", manifest.finite, true);
    field("slots", old.slots);
    field("config", config);
    field("groups", manifest.groups);
    field("scaler", manifest.scaler);
    field("user_data", old.user_data);
    field("ranks", old.ranks);
    field("files", manifest.files);
    field("tensors", old.tensors);
    field("history", manifest.history);
  }
};

class Migration {
 public:
  explicit Migration(Manifest& manifest) : manifest_(manifest) {}

  void run(OldManifest& old) {
    if (old.slots.size() > kMaxSlots) fail("there are {} slots", old.slots.size());
    for (GroupRecord& group : manifest_.groups) {
      group.optimizer = old.optimizer;
      group.slots = old.slots;
    }
    manifest_.user_data = place(old.user_data);
    for (OldRank& rank : old.ranks)
      manifest_.ranks.push_back({place(rank.rank_data), place(rank.optimizer_data)});
    for (OldTensor& tensor : old.tensors) {
      TensorRecord& record = manifest_.tensors.emplace_back(std::move(tensor.record));
      const auto group = std::ranges::find(manifest_.groups, tensor.group, &GroupRecord::name);
      record.group = static_cast<int>(group - manifest_.groups.begin());
      record.amax_history = place(tensor.amax_history);
      for (OldPiece& piece : tensor.pieces) record.pieces.push_back(migrate(piece));
    }
  }

 private:
  // Lays the entry after the others of its file.
  Blob place(KeyedBlob& blob) {
    if (blob.file < 0 || blob.file >= std::ssize(manifest_.files)) {
      fail("{} is in file {} of {}", quote(blob.key), blob.file, manifest_.files.size());
    }
    std::vector<KeyedBlob>& entries = manifest_.files[blob.file].version1_entries;
    blob.offset = entries.empty() ? 0 : entries.back().offset + entries.back().bytes;
    if (blob.bytes < 0 || blob.bytes > kMaxElements - blob.offset) {
      fail("{} has {} bytes, which its file cannot hold", quote(blob.key), blob.bytes);
    }
    return entries.emplace_back(std::move(blob));
  }

  std::optional<Blob> place(std::optional<KeyedBlob>& blob) {
    return blob ? std::optional(place(*blob)) : std::nullopt;
  }

  Piece migrate(OldPiece& old) {
    for (const OldArray& array : old.arrays) {
      // It named no storage, and a slot with block scales could only be a moment.
      const ArrayFormat& format = array.format;
      const bool is_moment = !old.cut.arrays.empty() && format.scaling == Scaling::flat_128;
      old.cut.arrays.push_back({format.dtype, format.scaling, array.scale_inv.has_value(),
                                is_moment ? scaled_storage(format.dtype, kMomentStorages) : Storage::none});
    }
    Piece piece{cuts_.share(std::move(old.cut))};
    piece.file = old.arrays[0].codes.file;
    piece.scale_inv = old.arrays[0].scale_inv.value_or(1);
    for (std::size_t role = 0; role < old.arrays.size(); ++role) {
      OldArray& array = old.arrays[role];
      const ArrayFormat& format = piece.cut->arrays[role];
      const Blob codes = place(array.codes);
      const Blob scales = place(array.scales).value_or(Blob{piece.file});
      if (codes.bytes != format.code_bytes || scales.bytes != format.scale_bytes) {
        fail("{} bytes of codes and {} of scales do not fit {} elements", codes.bytes, scales.bytes,
             piece.cut->range.size());
      }
      if (codes.file != piece.file || scales.file != piece.file) fail("a piece lies in several files");
      if (role == 0) piece.offset = codes.offset;
    }
    return piece;
  }

  Manifest& manifest_;
  CutPool cuts_;
};

}  // namespace

void read_version1(const nlohmann::json& document, Manifest& manifest) {
  OldManifest old;
  JsonReader<Version1Schema> reader(document, "the top level");
  Version1Schema::fields(reader, old, manifest);
  Migration(manifest).run(old);
}

}  // namespace fp8opt::detail
