#include "data/records/text_stream.h"

namespace lockstep {

absl::StatusOr<TextStream> TextStream::Over(UniqueFd file,
                                            const std::string& path,
                                            TextDecoder::BadBytes bad_bytes) {
  ASSIGN_OR_RETURN(std::unique_ptr<ByteStream> bytes,
                   ByteStream::Over(std::move(file), path));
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
