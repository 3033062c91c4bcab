#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/descriptor.h"
#include "checkpoint/file_system.h"

namespace fp8opt::detail {
namespace {

[[noreturn]] void fail_to(std::string_view action, const std::string& path) {
  const int number = errno;
  const std::string message =
      fmt::format("cannot {} {}: {}", action, quote(path), std::generic_category().message(number));
  if (number == ESTALE) throw ReplacedError(message);  // on NFS, another machine has removed it
  throw IoError(message);
}

// Whether errno says that the mount lacks the operation, in one of the usual ways or of the call's own.
bool is_unsupported(std::initializer_list<int> own_ways = {}) {
  constexpr int kKernelsNotSupported = 524;  // ENOTSUPP, which escapes from NFS, Lustre and Cray's DVS
  return errno == ENOSYS || errno == EOPNOTSUPP || errno == EINVAL || errno == kKernelsNotSupported ||
         std::ranges::count(own_ways, errno) != 0;
}

// Something that a mount may lack, and that a save can do without.
class Lack {
 public:
  Lack(std::string_view action, std::string_view consequence) : action_(action), consequence_(consequence) {}

  // For a call that has failed. It throws unless errno says that the operation is not supported.
  void tolerate(const std::string& path, std::initializer_list<int> own_ways = {}) {
    if (!is_unsupported(own_ways)) fail_to(action_, path);
    if (warned_.exchange(true)) return;
    log_warning(fmt::format("the file system cannot {} {}, so {}", action_, quote(path), consequence_));
  }

 private:
  std::string_view action_;
  std::string_view consequence_;
  std::atomic<bool> warned_ = false;
};

bool sync(const Descriptor& file) {
  return uninterrupted([&] { return ::fsync(file.number()); }) == 0;
}

class PosixInput final : public InputFile {
 public:
  // Without O_NONBLOCK, a named pipe would hang here instead of being refused.
  explicit PosixInput(std::string path) : path_(std::move(path)), file_(path_, O_RDONLY | O_NONBLOCK) {
    if (!file_.is_open()) fail_to("open", path_);
    struct stat status {};
    if (uninterrupted([&] { return ::fstat(file_.number(), &status); }) != 0) fail_to("examine", path_);
    if (!S_ISREG(status.st_mode)) fail<IoError>("{} is not a regular file", quote(path_));
    size_ = status.st_size;
  }

  std::int64_t size() const override { return size_; }

  void read(std::int64_t offset, void* data, std::size_t bytes) const override {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count = uninterrupted([&] {
        return ::pread(file_.number(), static_cast<char*>(data) + done, bytes - done, offset + done);
      });
      if (count < 0) fail_to("read", path_);
      if (count == 0) fail<IoError>("{} ends early, at byte {}", quote(path_), offset + done);
      done += count;
    }
  }

 private:
  std::string path_;
  Descriptor file_;
  std::int64_t size_ = 0;
};

class PosixOutput final : public OutputFile {
 public:
  PosixOutput(std::string path, std::shared_ptr<Lack> no_sync)
      : path_(std::move(path)), no_sync_(std::move(no_sync)), file_(path_, O_WRONLY | O_CREAT | O_EXCL) {
    if (!file_.is_open()) fail_to("create", path_);
  }

  std::size_t write_some(const void* data, std::size_t bytes) override {
    bytes = std::min<std::size_t>(bytes, kWritebackBytes);
    const ssize_t count = uninterrupted([&] { return ::pwrite(file_.number(), data, bytes, size_); });
    if (count == 0) errno = ENOSPC;
    if (count <= 0) fail_to("write", path_);
    size_ += count;
    start_writeback();
    return count;
  }

  // NFS may report a full disk or quota only at close, and a FUSE mount may upload only then. A close cannot
  // be repeated, so one that a signal interrupts has failed too.
  void finish() override {
    if (!sync(file_)) no_sync_->tolerate(path_);
    if (!file_.close()) fail_to("close", path_);
  }

 private:
  static constexpr std::int64_t kWritebackBytes = std::int64_t{16} << 20;

  // Keeps the disk busy while the rest is produced. It is only a hint: finish() reports any error.
  void start_writeback() {
    if (size_ - written_back_ < kWritebackBytes) return;
    written_back_ = size_;
#ifdef SYNC_FILE_RANGE_WRITE
    ::sync_file_range(file_.number(), 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
  }

  std::string path_;
  std::shared_ptr<Lack> no_sync_;
  Descriptor file_;
  std::int64_t size_ = 0;
  std::int64_t written_back_ = 0;
};

class PosixLock final : public FileLock {
 public:
  explicit PosixLock(const std::string& path) : file_(path, O_RDWR | O_CREAT | O_NOFOLLOW) {}
  // Closing is not enough, because a child that has just been forked may not have closed its copy yet.
  ~PosixLock() override {
    if (file_.is_open()) ::flock(file_.number(), LOCK_UN);
  }

  // If it returns false, errno says why.
  bool acquire() const {
    return file_.is_open() && uninterrupted([&] { return ::flock(file_.number(), LOCK_EX | LOCK_NB); }) == 0;
  }

 private:
  Descriptor file_;
};

class PosixFileSystem final : public FileSystem {
 public:
  std::string resolve(const std::string& path) override {
    std::error_code error;
    std::filesystem::path resolved = std::filesystem::absolute(path, error);
    if (!error) resolved = std::filesystem::weakly_canonical(resolved, error);
    if (error) fail<IoError>("cannot resolve {}: {}", quote(path), error.message());
    return resolved;
  }

  PathKind kind(const std::string& path) override {
    struct stat status {};
    const auto is_there = [&](const auto& examine) {
      if (uninterrupted([&] { return examine(path.c_str(), &status); }) == 0) return true;
      if (errno != ENOENT && errno != ENOTDIR) fail_to("examine", path);
      return false;
    };
    if (!is_there(::stat)) return PathKind::none;
    if (!S_ISDIR(status.st_mode)) return PathKind::file;
    if (!is_there(::lstat)) return PathKind::none;
    return S_ISLNK(status.st_mode) ? PathKind::linked_directory : PathKind::directory;
  }

  // One that is not there is empty, since a writer may remove it at any moment.
  std::vector<std::string> list(const std::string& directory) override {
    std::unique_ptr<DIR, int (*)(DIR*)> stream(nullptr, ::closedir);
    const auto open = [&] {
      stream.reset(::opendir(directory.c_str()));
      return stream == nullptr ? -1 : 0;
    };
    if (uninterrupted(open) != 0 && errno != ENOENT && errno != ENOTDIR) fail_to("list", directory);
    std::vector<std::string> names;
    while (stream != nullptr) {
      errno = 0;
      const dirent* entry = ::readdir(stream.get());
      if (entry == nullptr && errno == EINTR) continue;
      if (entry == nullptr && errno != 0) fail_to("list", directory);
      if (entry == nullptr) break;
      const std::string_view name = entry->d_name;
      if (name != "." && name != "..") names.emplace_back(name);
    }
    return names;
  }

  std::unique_ptr<InputFile> open(const std::string& path) override {
    return std::make_unique<PosixInput>(path);
  }

  std::unique_ptr<OutputFile> create(const std::string& path) override {
    return std::make_unique<PosixOutput>(path, no_file_sync_);
  }

  // A mount of an object store answers EPERM, because it cannot open an existing file for writing.
  std::unique_ptr<FileLock> lock(const std::string& path) override {
    auto held = std::make_unique<PosixLock>(path);
    if (held->acquire()) return held;
    if (errno == EWOULDBLOCK) return nullptr;
    no_locks_.tolerate(path, {ENOLCK, EPERM});
    return held;
  }

  void make_directory(const std::string& path) override {
    if (uninterrupted([&] { return ::mkdir(path.c_str(), 0777); }) != 0 && errno != EEXIST) {
      fail_to("create the directory", path);
    }
  }

  // Some mounts rename only to a new name, and answer EEXIST otherwise.
  bool rename(const std::string& from, const std::string& to) override {
    if (uninterrupted([&] { return std::rename(from.c_str(), to.c_str()); }) == 0) return true;
    if (!is_unsupported({EPERM, EXDEV, EEXIST})) fail_to("rename", from);
    return false;
  }

  void remove(const std::string& path) override {
    if (uninterrupted([&] { return std::remove(path.c_str()); }) == 0) return;
    if (errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST) fail_to("remove", path);
  }

  // EACCES comes from a directory that may be written but not read.
  void sync_directory(const std::string& path) override {
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY);
    if (!directory.is_open() || !sync(directory)) no_directory_sync_.tolerate(path, {EACCES, EBADF, EISDIR});
  }

 private:
  static constexpr std::string_view kNotDurable = "a power loss may undo or damage a save that has returned";

  Lack no_locks_{"lock", "a second writer would go unnoticed"};
  Lack no_directory_sync_{"sync the directory", kNotDurable};
  std::shared_ptr<Lack> no_file_sync_ = std::make_shared<Lack>("sync", kNotDurable);
};

}  // namespace

std::shared_ptr<FileSystem> make_posix_file_system() { return std::make_shared<PosixFileSystem>(); }

}  // namespace fp8opt::detail
