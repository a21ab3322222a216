#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/arithmetic.h"
#include "base/file.h"

namespace lockstep {

absl::StatusOr<MappedFile> MappedFile::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(path, O_RDONLY | O_NONBLOCK));
  struct stat info {};
  if (fstat(fd.get(), &info) != 0) return SystemError("inspect", path);
  if (!S_ISREG(info.st_mode)) {
    return InvalidArgument("{} is not a regular file. Name a file on disk.",
                           path);
  }
  MappedFile file;
  const size_t size = info.st_size;
  if (size == 0) return file;
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fd.get(), 0);
  if (data == MAP_FAILED) return SystemError("map", path);
  file.data_.reset(static_cast<const char*>(data),
                   [data, size](const char*) { munmap(data, size); });
  file.size_ = size;
  return file;
}

void MappedFile::Release(std::string_view part) const {
  // The kernel maps pages round each fault, up to a huge page's worth.
  constexpr int64_t kMargin = 2 << 20;
  if (part.empty()) return;
  const int64_t offset = part.data() - data_.get();
  const int64_t begin = offset / kMargin * kMargin;
  const int64_t end =
      std::min<int64_t>(size_, RoundUp(offset + std::ssize(part), kMargin));
  madvise(const_cast<char*>(data_.get()) + begin, end - begin, MADV_DONTNEED);
}

}  // namespace lockstep
