#include "data/records/byte_stream.h"

#include <sys/stat.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <span>

namespace lockstep {

// Decompresses any number of members, one after another.
class ByteStream::Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  virtual ~Decoder() = default;

  // Advances `input` and `output` by what it used and filled.
  virtual absl::Status Decode(std::string_view& input,
                              std::span<char>& output) = 0;
  // Whether the input so far ends where a member does.
  virtual bool finished() const = 0;
};

namespace {

absl::Status Damaged(std::string_view format, std::string_view cause) {
  return DataLoss("the {} data is damaged ({}). Copy or download it again.",
                  format, cause);
}

class GzipDecoder final : public ByteStream::Decoder {
 public:
  GzipDecoder() { inflateInit2(&stream_, MAX_WBITS + kGzipWrapper); }
  ~GzipDecoder() override { inflateEnd(&stream_); }

  absl::Status Decode(std::string_view& input,
                      std::span<char>& output) override {
    if (finished_) {
      // Archivers pad with zeros, which gzip itself ignores.
      input.remove_prefix(
          std::min(input.size(), input.find_first_not_of('\0')));
      if (input.empty()) return absl::OkStatus();
      inflateReset(&stream_);
    }
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = output.size();
    const int code = inflate(&stream_, Z_NO_FLUSH);
    if (code != Z_OK && code != Z_STREAM_END && code != Z_BUF_ERROR) {
      return Damaged("gzip",
                     stream_.msg != nullptr ? stream_.msg : zError(code));
    }
    finished_ = code == Z_STREAM_END;
    input.remove_prefix(input.size() - stream_.avail_in);
    output = output.last(stream_.avail_out);
    return absl::OkStatus();
  }

  bool finished() const override { return finished_; }

 private:
  static constexpr int kGzipWrapper = 16;

  z_stream stream_ = {};
  bool finished_ = false;
};

class ZstdDecoder final : public ByteStream::Decoder {
 public:
  ~ZstdDecoder() override { ZSTD_freeDCtx(context_); }

  absl::Status Decode(std::string_view& input,
                      std::span<char>& output) override {
    if (finished_ && input.empty()) return absl::OkStatus();
    ZSTD_inBuffer from = {input.data(), input.size(), 0};
    ZSTD_outBuffer to = {output.data(), output.size(), 0};
    const size_t code = ZSTD_decompressStream(context_, &to, &from);
    if (ZSTD_getErrorCode(code) == ZSTD_error_frameParameter_windowTooLarge) {
      return InvalidArgument(
          "the zstd window is over the limit of 128 MiB. Compress it again "
          "with `zstd -dc --long=31 FILE | zstd -o NEW`.");
    }
    if (ZSTD_isError(code)) return Damaged("zstd", ZSTD_getErrorName(code));
    finished_ = code == 0;
    input.remove_prefix(from.pos);
    output = output.subspan(to.pos);
    return absl::OkStatus();
  }

  bool finished() const override { return finished_; }

 private:
  ZSTD_DCtx* context_ = ZSTD_createDCtx();
  bool finished_ = false;
};

bool IsZstd(std::string_view start) {
  // pzstd begins with a frame that readers skip.
  const bool skippable = start.size() >= 4 && (start[0] & 0xF0) == 0x50 &&
                         start.substr(1, 3) == "\x2A\x4D\x18";
  return skippable || start.starts_with("\x28\xB5\x2F\xFD");
}

}  // namespace

ByteStream::ByteStream(std::string path, UniqueFd fd)
    : path_(std::move(path)), fd_(std::move(fd)) {}

ByteStream::~ByteStream() = default;

absl::StatusOr<std::unique_ptr<ByteStream>> ByteStream::Over(
    UniqueFd fd, const std::string& path) {
  struct stat facts = {};
  if (fstat(fd.get(), &facts) != 0) return SystemError("read", path);
  std::unique_ptr<ByteStream> stream(new ByteStream(path, std::move(fd)));
  stream->file_bytes_ = facts.st_size;
  RETURN_IF_ERROR(stream->Refill());
  if (stream->unread_.starts_with("\x1F\x8B")) {
    stream->decoder_ = std::make_unique<GzipDecoder>();
  } else if (IsZstd(stream->unread_)) {
    stream->decoder_ = std::make_unique<ZstdDecoder>();
  }
  return stream;
}

absl::Status ByteStream::Refill() {
  if (!unread_.empty() || at_end_of_file_) return absl::OkStatus();
  ASSIGN_OR_RETURN(input_, ReadUpTo(fd_.get(), kChunkBytes, path_));
  unread_ = input_;
  read_bytes_ += std::ssize(input_);
  at_end_of_file_ = input_.size() < kChunkBytes;
  return absl::OkStatus();
}

absl::StatusOr<std::string> ByteStream::Read() {
  if (decoder_ == nullptr) {
    RETURN_IF_ERROR(Refill());
    return std::string(std::exchange(unread_, {}));
  }
  std::string chunk(kChunkBytes, '\0');
  std::span<char> room = chunk;
  while (!room.empty()) {
    RETURN_IF_ERROR(Refill());
    const bool starved = unread_.empty();
    const size_t room_before = room.size();
    RETURN_IF_ERROR(WithContext(path_, decoder_->Decode(unread_, room)));
    if (!starved || room.size() < room_before) continue;
    if (decoder_->finished()) break;
    return DataLoss(
        "{}: the compressed data is truncated. Copy or download it again.",
        path_);
  }
  chunk.resize(chunk.size() - room.size());
  return chunk;
}

double ByteStream::progress() const {
  // A pipe has no size, and a file may grow.
  if (file_bytes_ == 0) return at_end_of_file_ ? 1 : 0;
  const auto used = static_cast<double>(read_bytes_ - std::ssize(unread_));
  return std::min(1.0, used / static_cast<double>(file_bytes_));
}

}  // namespace lockstep
