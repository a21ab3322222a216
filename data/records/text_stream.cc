#include "data/records/text_stream.h"

namespace lockstep {

absl::StatusOr<TextStream> TextStream::Open(const std::string& path,
                                            Pipes pipes,
                                            TextDecoder::BadBytes bad_bytes) {
  ASSIGN_OR_RETURN(std::unique_ptr<ByteStream> bytes,
                   ByteStream::Open(path, pipes));
  return TextStream(std::move(bytes), TextDecoder(path, bad_bytes));
}

absl::StatusOr<std::string> TextStream::Read() {
  while (true) {
    ASSIGN_OR_RETURN(const std::string chunk, bytes_->Read());
    ASSIGN_OR_RETURN(std::string text,
                     decoder_.Decode(chunk, /*last=*/chunk.empty()));
    if (!text.empty() || chunk.empty()) return text;
  }
}

}  // namespace lockstep
