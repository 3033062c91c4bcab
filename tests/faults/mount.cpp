#include "tests/faults/mount.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdio>

#include "tests/faults/allocations.h"

// The calls are defined under other names, so that they need not match how the C library declares them.
#define FP8OPT_REPLACES(name) __asm__(#name) __attribute__((visibility("default")))
#define FP8OPT_REAL(name) reinterpret_cast<decltype(&::name)>(dlsym(RTLD_NEXT, #name))

namespace fp8opt::test {
namespace {

std::atomic<Mount*> mounted = nullptr;

std::string path_of(int descriptor) {
  std::error_code closed;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), closed);
}

// Returns whether the call fails, with errno set.
bool fails(std::string_view name, const char* path, int descriptor = -1, int flags = 0) {
  Mount* mount = mounted;
  if (mount == nullptr || Immunity::is_held) return false;
  const Immunity immunity;
  const int before = errno;
  if (descriptor >= 0) flags = fcntl(descriptor, F_GETFL);
  const FileCall call{name, descriptor >= 0 ? path_of(descriptor) : path, (flags & O_ACCMODE) != O_RDONLY};
  const int error = mount->before && mount->holds(call.path) ? mount->before(call) : 0;
  errno = error != 0 ? error : before;
  return error != 0;
}

}  // namespace

Mount::Mount() { mounted = this; }

Mount::~Mount() { mounted = nullptr; }

bool is_open(const std::string& path) {
  std::error_code closed;
  for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (std::filesystem::read_symlink(link, closed) == path) return true;
  }
  return false;
}

int mock_open(const char* path, int flags, ...) FP8OPT_REPLACES(open);
ssize_t mock_pread(int file, void* data, size_t bytes, off_t offset) FP8OPT_REPLACES(pread);
ssize_t mock_pwrite(int file, const void* data, size_t bytes, off_t offset) FP8OPT_REPLACES(pwrite);
int mock_fsync(int file) FP8OPT_REPLACES(fsync);
int mock_close(int file) FP8OPT_REPLACES(close);
int mock_flock(int file, int operation) FP8OPT_REPLACES(flock);
int mock_mkdir(const char* path, mode_t mode) FP8OPT_REPLACES(mkdir);
int mock_rename(const char* from, const char* to) FP8OPT_REPLACES(rename);
int mock_remove(const char* path) FP8OPT_REPLACES(remove);

int mock_open(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return fails("open", path, -1, flags) ? -1 : openat(AT_FDCWD, path, flags, mode);
}

ssize_t mock_pread(int file, void* data, size_t bytes, off_t offset) {
  return fails("pread", "", file) ? -1 : pread64(file, data, bytes, offset);
}

// No mount is asked for more than an object store's offers.
ssize_t mock_pwrite(int file, const void* data, size_t bytes, off_t offset) {
  if (mounted != nullptr && offset != lseek(file, 0, SEEK_END)) {
    errno = EINVAL;
    return -1;
  }
  return fails("pwrite", "", file) ? -1 : pwrite64(file, data, bytes, offset);
}

int mock_fsync(int file) {
  if (mounted == nullptr) return FP8OPT_REAL(fsync)(file);
  return fails("fsync", "", file) ? -1 : 0;
}

int mock_close(int file) {
  static const auto real = FP8OPT_REAL(close);
  if (!fails("close", "", file)) return real(file);
  const int error = errno;
  const off_t size = lseek(file, 0, SEEK_END);
  const bool is_lost = ftruncate(file, 0) == 0 && ftruncate(file, size) == 0;
  real(file);
  errno = is_lost ? error : EIO;
  return -1;
}

int mock_flock(int file, int operation) {
  static const auto real = FP8OPT_REAL(flock);
  return fails("flock", "", file) ? -1 : real(file, operation);
}

int mock_mkdir(const char* path, mode_t mode) {
  return fails("mkdir", path) ? -1 : mkdirat(AT_FDCWD, path, mode);
}

int mock_rename(const char* from, const char* to) {
  return fails("rename", from) ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int mock_remove(const char* path) {
  static const auto real = FP8OPT_REAL(remove);
  return fails("remove", path) ? -1 : real(path);
}

}  // namespace fp8opt::test
