// Lockstep's side of compare_tokenizers.py.
//   tokenizer-ids FOLDER          Encodes the texts on standard input.
//   tokenizer-ids FOLDER --bytes  Writes the byte tokenizer into FOLDER.
// A text arrives as its size, a line break and its bytes. Its answer is two
// lines: the prefix and the ids, then the decoded ids in hexadecimal.

#include <iostream>

#include "base/durable_file.h"
#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

absl::Status WriteByteTokenizer(const std::string& folder) {
  RETURN_IF_ERROR(WriteFileDurably(JoinPath(folder, "tokenizer.json"),
                                   ByteTokenizerJson()));
  return WriteFileDurably(JoinPath(folder, "tokenizer_config.json"),
                          ByteTokenizerConfigJson());
}

absl::Status EncodeInput(const std::string& folder) {
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(folder));
  Encoder encoder(tokenizer);
  for (std::streamsize size = 0; std::cin >> size && std::cin.ignore();) {
    std::string text(size, '\0');
    std::cin.read(text.data(), size);
    std::vector<int32_t> ids(tokenizer->prefix().begin(),
                             tokenizer->prefix().end());
    RETURN_IF_ERROR(encoder.Encode(text, ids, {}));
    for (const int32_t id : ids) std::cout << id << ' ';
    std::cout << '\n';
    for (const uint8_t byte : tokenizer->Decode(ids)) {
      constexpr std::string_view kDigits = "0123456789abcdef";
      std::cout << kDigits[byte >> 4] << kDigits[byte & 15];
    }
    std::cout << '\n';
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  const bool bytes = argc == 3 && std::string_view(argv[2]) == "--bytes";
  if (argc != 2 && !bytes) {
    std::cerr << "Usage: tokenizer-ids FOLDER [--bytes]\n";
    return 2;
  }
  const absl::Status status = bytes ? lockstep::WriteByteTokenizer(argv[1])
                                    : lockstep::EncodeInput(argv[1]);
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
