#include "checkpoint/data_writer.h"

#include "checkpoint/file_names.h"
#include "tensor/text.h"

namespace fp8opt::detail {

std::optional<Blob> blob_for(std::string_view bytes) {
  if (bytes.empty()) return std::nullopt;
  return Blob{.bytes = std::ssize(bytes)};
}

DataWriter::DataWriter(OutputFile& file, Manifest& manifest, int rank) : rank_(rank) {
  declare(manifest.user_data, "user_data");
  for (RankRecord& record : manifest.ranks) {
    declare(record.rank_data, "rank_data");
    declare(record.optimizer_data, "optimizer_data");
  }
  for (TensorRecord& tensor : manifest.tensors) {
    const std::string prefix = printable(label_of(tensor.key())) + "/";
    const std::vector<std::string> roles = manifest.roles(tensor);
    if (auto& history = tensor.amax_history) {
      declare(*history, prefix + "amax_history", "F32", {history->bytes / std::int64_t{sizeof(float)}});
    }
    for (Piece& piece : tensor.pieces) {
      for (std::size_t role = 0; role < roles.size(); ++role) {
        declare(piece, piece.arrays.at(role), prefix + printable(roles[role]));
      }
    }
  }
  writer_.emplace(file, std::move(entries_), SafetensorsMetadata{{"format", "pt"}});
  manifest.files.at(0).bytes = writer_->file_bytes();
}

void DataWriter::declare(Blob& blob, const std::string& key, std::string dtype,
                         std::vector<std::int64_t> shape) {
  blob.file = rank_;
  blob.key = key;
  while (!keys_.insert(blob.key).second) blob.key += fmt::format("~{}", entries_.size());
  blob.checksum = checksum_of("");
  pending_[&blob].entry = entries_.size();
  entries_.push_back({blob.key, std::move(dtype), std::move(shape)});
}

void DataWriter::declare(std::optional<Blob>& blob, const std::string& key) {
  if (blob) declare(*blob, key, "U8", {blob->bytes});
}

void DataWriter::declare(const Piece& piece, StoredArray& array, const std::string& key) {
  const TensorRef layout = layout_of(piece, array);
  array.codes.bytes = code_bytes(array.dtype, piece.range.size());
  std::vector<std::int64_t> shape = piece.shape;
  if (piece.range.size() != layout.size()) shape = {piece.range.size()};
  if (format_of(array.dtype).bits < 8) shape = {array.codes.bytes};
  declare(array.codes, key, safetensors_dtype(array.dtype), std::move(shape));

  array.scales.reset();
  if (!has_blocks(array.scaling)) return;
  const int width = block_of(array.scaling).scale_bytes;
  array.scales = Blob{.bytes = scale_span(layout, piece.range).size()};
  declare(*array.scales, key + ".scales", width == 1 ? "U8" : "F32", {array.scales->bytes / width});
}

void DataWriter::write(Blob& blob, const void* data, std::size_t bytes) {
  Pending& pending = pending_.at(&blob);
  writer_->append(pending.entry, data, bytes);
  if (!pending.checksum) pending.checksum.emplace();
  pending.checksum->add(data, bytes);
  pending.written += static_cast<std::int64_t>(bytes);
  if (pending.written < blob.bytes) return;
  blob.checksum = pending.checksum->value();
  pending.checksum.reset();
}

void DataWriter::append(StoredArray& array, const HostChunk& chunk) {
  array.scale_inv = chunk.scale_inv;
  write(array.codes, chunk.codes.data(), chunk.codes.size());
  if (array.scales) write(*array.scales, chunk.scales.data(), chunk.scales.size());
}

void DataWriter::append(std::optional<Blob>& blob, std::string_view bytes) {
  if (blob) write(*blob, bytes.data(), bytes.size());
}

void write_checkpoint(const std::shared_ptr<FileSystem>& files, const Destination& destination,
                      Manifest& manifest, const std::function<void(DataWriter&)>& fill) {
  Transaction transaction(files, destination);
  manifest.files = {{data_file_name(transaction.generation(), 0)}};
  {
    const std::unique_ptr<OutputFile> file =
        files->create(join_path(destination.directory(), manifest.files[0].name));
    DataWriter writer(*file, manifest, 0);
    fill(writer);
    writer.finish();
  }
  transaction.commit(manifest);
}

}  // namespace fp8opt::detail
