#include "checkpoint/io/reader.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/format/checksum.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/format/index.h"
#include "checkpoint/format/manifest_json.h"
#include "checkpoint/io/data_writer.h"
#include "checkpoint/io/directory.h"
#include "checkpoint/io/parallel.h"

namespace fp8opt::detail {
namespace {

// Together well under the usual limit of 1024 open files.
constexpr std::size_t kKeptFiles = 128;
constexpr std::size_t kPassingFiles = 32;
constexpr std::int64_t kVerifyBytes = std::int64_t{256} << 10;

// Gives the checksums of neighbouring ranges of bytes, which it reads a buffer at a time.
template <class Read>
class Hasher {
 public:
  Hasher(Range bytes, Read read)
      : unread_(bytes),
        buffer_(std::make_unique_for_overwrite<char[]>(std::min(bytes.size(), kVerifyBytes))),
        read_(read) {}

  std::uint64_t next(std::int64_t bytes) {
    while (bytes > 0) {
      if (held_.empty()) {
        held_ = {buffer_.get(), static_cast<std::size_t>(std::min(unread_.size(), kVerifyBytes))};
        read_(unread_.begin, buffer_.get(), held_.size());
        unread_.begin += std::ssize(held_);
      }
      const std::int64_t count = std::min(bytes, std::ssize(held_));
      checksum_.add(held_.data(), count);
      held_.remove_prefix(count);
      bytes -= count;
    }
    return checksum_.take();
  }

 private:
  Range unread_;
  std::unique_ptr<char[]> buffer_;
  std::string_view held_;
  Checksum checksum_;
  Read read_;
};

}  // namespace

// A small piece is one read, and a large one's arrays go to several threads.
void Selection::add(const TensorRecord& tensor, const Piece& piece, std::size_t roles) {
  for (std::size_t role = 0; role < std::min(roles, piece.cut->arrays.size()); ++role) {
    const auto index = static_cast<std::uint8_t>(role);
    if (role == 0 || piece.cut->bytes() > kVerifyBytes) arrays_.push_back({&tensor, &piece, index, index});
    ++arrays_.back().end_role;
    bytes_ += piece.cut->arrays[role].bytes();
  }
}

void Selection::add(const TensorRecord& tensor, std::size_t roles) {
  for (const Piece& piece : tensor.pieces) add(tensor, piece, roles);
}

template <class Work>
auto CheckpointReader::unless_replaced(const Work& work) const {
  try {
    return work();
  } catch (const Error&) {
    require_current();
    throw;
  }
}

void CheckpointReader::require_current() const {
  if (checksum_of(read_manifest_text(*files_, directory_)) == identity_) return;
  fail<ReplacedError>("{} keeps being replaced while it is read; read a copy", quote(directory_));
}

CheckpointReader::CheckpointReader(std::shared_ptr<FileSystem> files, std::string directory)
    : files_(std::move(files)), directory_(std::move(directory)) {
  const std::string what = quote(join_path(directory_, kManifestName));
  {
    const std::string text = read_manifest_text(*files_, directory_);
    identity_ = checksum_of(text);
    manifest_ = unless_replaced([&] { return parse_manifest(text, what); });
  }
  if (manifest_.version > 1) unless_replaced([&] { open_index(); });
  validate_manifest(manifest_, what);
  for (const TensorRecord& tensor : manifest_.tensors) by_key_[{tensor.name, tensor.expert}] = &tensor;
  for (const TensorRecord& tensor : manifest_.tensors) {
    for (const std::string& alias : tensor.aliases) by_key_.try_emplace({alias, tensor.expert}, &tensor);
  }
}

void CheckpointReader::open_index() {
  const IndexFile& index = manifest_.index;
  const std::string path = join_path(directory_, index.name);
  const std::shared_ptr<const InputFile> file = open_listed(index.name, index.bytes);
  Hasher hasher({0, index.bytes},
                [&](std::int64_t offset, void* data, std::size_t bytes) { file->read(offset, data, bytes); });
  if (hasher.next(index.bytes) != index.checksum) {
    fail<CheckpointError>("{} is corrupt: its checksum is wrong", quote(path));
  }
  read_index(file, path, manifest_);
}

const TensorRecord* CheckpointReader::find(const TensorKey& key) const {
  const auto found = by_key_.find({key.first, key.second});
  return found == by_key_.end() ? nullptr : found->second;
}

std::unique_ptr<InputFile> CheckpointReader::open_listed(const std::string& name, std::int64_t bytes) const {
  const std::string path = join_path(directory_, name);
  if (!files_->has_appeared(path) || files_->is_directory(path)) {
    fail<CheckpointError>("the file {} is missing", quote(path));
  }
  std::unique_ptr<InputFile> file = files_->open(path);
  if (file->size() != bytes) {
    fail<CheckpointError>("{} is {}: it has {} bytes, not {}", quote(path),
                          file->size() < bytes ? "truncated" : "too long", file->size(), bytes);
  }
  return file;
}

std::shared_ptr<const SafetensorsReader> CheckpointReader::contents_of(int file) const {
  const std::lock_guard lock(mutex_);
  for (const auto* open : {&kept_files_, &passing_files_}) {
    if (const auto found = open->find(file); found != open->end()) return found->second;
  }
  if (passing_files_.size() == kPassingFiles) passing_files_.clear();
  const DataFile& listed = manifest_.files[file];
  auto contents = unless_replaced([&] {
    return std::make_shared<const SafetensorsReader>(open_listed(listed.name, listed.bytes),
                                                     join_path(directory_, listed.name));
  });
  return (kept_files_.size() < kKeptFiles ? kept_files_ : passing_files_)[file] = std::move(contents);
}

void CheckpointReader::read(int file, std::int64_t offset, void* data, std::size_t bytes) const {
  if (bytes == 0) return;
  const auto contents = contents_of(file);
  const DataFile& listed = manifest_.files[file];
  const auto read_entry = [&](std::string_view key, std::int64_t from, std::int64_t count) {
    const SafetensorsEntry* entry = contents->find(key);
    if (entry == nullptr || entry->bytes < from + count) {
      fail<CheckpointError>("{} has no entry {} of {} bytes", quote(join_path(directory_, listed.name)),
                            quote(key), from + count);
    }
    contents->read(*entry, from, data, count);
    data = static_cast<char*>(data) + count;
  };
  unless_replaced([&] {
    const std::int64_t end = offset + static_cast<std::int64_t>(bytes);
    if (manifest_.version > 1) return read_entry(kDataKey, offset, end - offset);
    auto entry = std::ranges::upper_bound(listed.version1_entries, offset, {}, &Blob::offset) - 1;
    for (std::int64_t at = offset; at < end; ++entry) {
      const std::int64_t stop = std::min(end, entry->offset + entry->bytes);
      read_entry(entry->key, at - entry->offset, stop - at);
      at = stop;
    }
  });
}

void CheckpointReader::add_checked_parts(const Blob& blob, std::vector<Blob>& parts) const {
  if (manifest_.version > 1) return parts.push_back(blob);
  const std::vector<KeyedBlob>& entries = manifest_.files[blob.file].version1_entries;
  parts.insert(parts.end(), std::ranges::lower_bound(entries, blob.offset, {}, &Blob::offset),
               std::ranges::lower_bound(entries, blob.offset + blob.bytes, {}, &Blob::offset));
}

void CheckpointReader::fail_checksum(const Blob& blob, std::string_view what, std::uint64_t checksum) const {
  require_current();
  fail<CheckpointError>("{} is corrupt: the checksum of {} is {:016x}, not {:016x}",
                        quote(join_path(directory_, manifest_.files[blob.file].name)), what, checksum,
                        blob.checksum);
}

void CheckpointReader::verify(const Selection::Arrays& arrays, const OnProgress& on_progress) const {
  const Piece& piece = *arrays.piece;
  const Blob last = piece.blob(arrays.end_role - 1);
  Hasher hasher({piece.blob(arrays.first_role).offset, last.offset + last.bytes},
                [&](std::int64_t offset, void* data, std::size_t bytes) {
                  read(piece.file, offset, data, bytes);
                  if (on_progress) on_progress(static_cast<std::int64_t>(bytes));
                });
  std::vector<Blob> parts;
  for (std::size_t role = arrays.first_role; role < arrays.end_role; ++role) {
    parts.clear();
    add_checked_parts(piece.blob(role), parts);
    for (const Blob& part : parts) {
      const std::uint64_t checksum = hasher.next(part.bytes);
      if (checksum == part.checksum) continue;
      const std::string what = fmt::format("{} of {}", quote(manifest_.roles(*arrays.tensor)[role]),
                                           quote(label_of(arrays.tensor->key())));
      fail_checksum(part, what, checksum);
    }
  }
}

void CheckpointReader::verify(Selection selection, int threads, const OnProgress& on_progress) const {
  std::vector<Selection::Arrays> all = selection.take();
  std::ranges::sort(all, {}, [](const Selection::Arrays& each) {
    return std::tuple(each.piece->file, each.piece->offset, each.first_role);
  });
  std::size_t opened = 0;
  for (std::size_t index = 0; index < all.size() && opened < kKeptFiles; ++index) {
    if (index != 0 && all[index].piece->file == all[index - 1].piece->file) continue;
    contents_of(all[index].piece->file);
    ++opened;
  }
  run_tasks(all.size(), threads, [&](std::size_t index) { verify(all[index], on_progress); });
}

void CheckpointReader::verify_all(int threads, const OnProgress& on_progress) const {
  for (std::size_t file = 0; file < manifest_.files.size(); ++file) contents_of(static_cast<int>(file));
  Selection selection;
  for (const TensorRecord& tensor : manifest_.tensors) selection.add(tensor);
  verify(std::move(selection), threads, on_progress);
  for (const Blob* blob : manifest_.loose_blobs()) read_bytes(*blob);
}

std::string CheckpointReader::read_bytes(const std::optional<Blob>& blob) const {
  if (!blob) return {};
  contents_of(blob->file);  // so that the size is a real one before it is allocated
  std::string bytes(blob->bytes, '\0');
  read(blob->file, blob->offset, bytes.data(), bytes.size());
  const std::uint64_t checksum = checksum_of(bytes);
  if (checksum != blob->checksum) {
    fail_checksum(*blob, fmt::format("its {} bytes at {}", blob->bytes, blob->offset), checksum);
  }
  return bytes;
}

void CheckpointReader::read_stored(const Piece& piece, std::size_t role, Range range,
                                   HostChunk& chunk) const {
  const Cut& cut = *piece.cut;
  const ArrayFormat& array = cut.arrays.at(role);
  contents_of(piece.file);  // likewise
  const TensorRef layout = cut.layout(array);
  const Range before{cut.range.begin, range.begin};
  const StoredBytes skipped = stored_bytes(layout.storage(), before.size());
  const auto read_part = [&](std::int64_t offset, std::vector<std::uint8_t>& part) {
    read(piece.file, piece.offset + array.offset + offset, part.data(), part.size());
  };
  chunk.reset(layout, range);
  chunk.scale_inv = piece.scale_inv_of(role);
  read_part(skipped.codes, chunk.codes);
  read_part(array.code_bytes + skipped.remainders, chunk.remainders);
  read_part(array.code_bytes + array.remainder_bytes + scale_span(layout, before).size(), chunk.scales);
}

void CheckpointReader::read_packed(const Piece& piece, Range range, PackedMoments& packed) const {
  const ArrayFormat& directions = piece.cut->arrays.at(kDirectionRole);
  const ArrayFormat& roots = piece.cut->arrays.at(kRootRole);
  const StoredBytes skipped = stored_bytes(Storage::direction_5, range.begin - piece.cut->range.begin);
  const auto read_part = [&](std::int64_t offset, auto& part) {
    read(piece.file, piece.offset + offset, part.data(), part.size() * sizeof part[0]);
  };
  packed.resize(range.size());
  packed.root_offset = piece.root_offset;
  read_part(directions.offset + skipped.codes, packed.words);
  read_part(directions.offset + directions.code_bytes + skipped.scales, packed.direction_scales);
  read_part(roots.offset + skipped.scales, packed.root_scales);
}

void CheckpointReader::read_chunk(const Piece& piece, std::size_t role, Range range, HostChunk& chunk) const {
  const ArrayFormat& array = piece.cut->arrays.at(role);
  if (!array.is_packed()) return read_stored(piece, role, range, chunk);
  contents_of(piece.file);  // a file that is too short fails before its sizes are allocated
  chunk.reset(piece.cut->layout(array), range);
  read_packed(piece, range, chunk.packed);
}

void CheckpointReader::scan(const TensorRecord& tensor, std::size_t role,
                            const std::function<void(const Piece&, HostChunk&)>& visit) const {
  HostChunk chunk;
  for (const Piece& piece : tensor.pieces) {
    const Cut& cut = *piece.cut;
    for (const Range range : chunks_of(cut.range, granule_of(cut.layout(cut.arrays.at(role))))) {
      read_chunk(piece, role, range, chunk);
      visit(piece, chunk);
    }
  }
}

}  // namespace fp8opt::detail
