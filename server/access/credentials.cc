#include "server/access/credentials.h"

#include <arpa/inet.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <map>
#include <memory>

#include "absl/strings/ascii.h"
#include "base/durable_file.h"
#include "base/secrets.h"
#include "base/text_decoder.h"
#include "server/access/token_folder.h"

namespace lockstep {
namespace {

using Key = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;
using Buffer = std::unique_ptr<BIO, decltype(&BIO_free)>;

constexpr int kValidDays = 3650;

Key NewKey() {
  return {EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), &EVP_PKEY_free};
}

struct Signer {
  X509* certificate;  // Null to sign one's own.
  EVP_PKEY* key;
};

// Null if OpenSSL fails.
Certificate Issue(const std::string& name, EVP_PKEY* key, Signer signer,
                  const std::map<int, std::string>& extensions) {
  Certificate made(X509_new(), &X509_free);
  X509* issuer =
      signer.certificate != nullptr ? signer.certificate : made.get();
  bool ok =
      made && key != nullptr && X509_set_version(made.get(), 2) == 1 &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(made.get()),
                              std::stoull(RandomHex(8), nullptr, 16) | 1) ==
          1 &&
      // From yesterday, for machines whose clocks are behind.
      X509_time_adj_ex(X509_getm_notBefore(made.get()), -1, 0, nullptr) &&
      X509_time_adj_ex(X509_getm_notAfter(made.get()), kValidDays, 0,
                       nullptr) &&
      X509_set_pubkey(made.get(), key) == 1 &&
      X509_NAME_add_entry_by_txt(
          X509_get_subject_name(made.get()), "CN", MBSTRING_ASC,
          reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1,
          0) == 1 &&
      X509_set_issuer_name(made.get(), X509_get_subject_name(issuer)) == 1;
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer, made.get(), nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions) {
    X509_EXTENSION* extension =
        ok ? X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str())
           : nullptr;
    ok = extension != nullptr && X509_add_ext(made.get(), extension, -1) == 1;
    X509_EXTENSION_free(extension);
  }
  if (!ok || X509_sign(made.get(), signer.key, EVP_sha256()) == 0) made.reset();
  return made;
}

template <typename Write>
std::string PemOf(const Write& write) {
  const Buffer buffer(BIO_new(BIO_s_mem()), &BIO_free);
  write(buffer.get());
  char* text = nullptr;
  const auto size = BIO_get_mem_data(buffer.get(), &text);
  return {text, static_cast<size_t>(size)};
}

absl::StatusOr<std::string> AlternativeName(const std::string& host) {
  in6_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1 ||
      inet_pton(AF_INET6, host.c_str(), &address) == 1)
    return "IP:" + host;
  if (!host.empty() && host.size() <= 253 &&
      std::ranges::all_of(host, [](char c) {
        return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
      }))
    return "DNS:" + host;
  return InvalidArgument(
      "--host is \"{}\", but must be a host name or an address, with no port.",
      host);
}

absl::Status CheckKeyPair(const Credentials& credentials,
                          const std::string& folder) {
  const auto buffer = [](const std::string& pem) {
    return Buffer(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())),
                  &BIO_free);
  };
  // Without this OpenSSL would ask the terminal for an encrypted key's phrase.
  const auto no_phrase = [](char*, int, int, void*) { return -1; };
  const Certificate certificate(
      PEM_read_bio_X509(buffer(credentials.certificate_pem).get(), nullptr,
                        no_phrase, nullptr),
      &X509_free);
  const Key key(PEM_read_bio_PrivateKey(buffer(credentials.key_pem).get(),
                                        nullptr, no_phrase, nullptr),
                &EVP_PKEY_free);
  std::string_view problem;
  if (!certificate) {
    problem = "server.pem is not a PEM certificate";
  } else if (!key) {
    problem = "server.key is not an unencrypted PEM key";
  } else if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    problem = "server.key is not the key of server.pem";
  } else if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0) {
    problem = "server.pem has expired";
  } else {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "{}. Replace it, or make new ones with `lockstep credentials`.",
      JoinPath(folder, problem));
}

}  // namespace

absl::StatusOr<Credentials> Credentials::Load(const std::string& folder) {
  Credentials loaded;
  ASSIGN_OR_RETURN(loaded.certificate_pem,
                   ReadTextFile(JoinPath(folder, "server.pem"), 1 << 20));
  ASSIGN_OR_RETURN(loaded.key_pem,
                   ReadTextFile(JoinPath(folder, "server.key"), 1 << 20));
  RETURN_IF_ERROR(CheckKeyPair(loaded, folder));
  ASSIGN_OR_RETURN(loaded.tokens, TokenFolder::Open(folder));
  return loaded;
}

absl::Status CreateCredentials(const std::string& folder,
                               std::vector<std::string> hosts) {
  hosts.insert(hosts.end(), {"localhost", "127.0.0.1", "::1"});
  std::string names;
  for (const std::string& host : hosts) {
    ASSIGN_OR_RETURN(const std::string name, AlternativeName(host));
    names += (names.empty() ? "" : ",") + name;
  }
  const Key authority_key = NewKey();
  const Key server_key = NewKey();
  const Certificate authority =
      Issue("Lockstep authority " + RandomHex(4), authority_key.get(),
            {nullptr, authority_key.get()},
            {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
             {NID_key_usage, "critical,keyCertSign"},
             {NID_subject_key_identifier, "hash"}});
  const Certificate server =
      Issue("Lockstep coordinator", server_key.get(),
            {authority.get(), authority_key.get()},
            {{NID_basic_constraints, "critical,CA:FALSE"},
             {NID_key_usage, "critical,digitalSignature"},
             {NID_ext_key_usage, "serverAuth"},
             {NID_authority_key_identifier, "keyid"},
             {NID_subject_alt_name, names}});
  if (!authority || !server)
    return absl::InternalError("OpenSSL cannot make a certificate.");

  std::map<std::string, std::string> files = {
      {"ca.pem",
       PemOf([&](BIO* out) { PEM_write_bio_X509(out, authority.get()); })},
      {"server.pem",
       PemOf([&](BIO* out) { PEM_write_bio_X509(out, server.get()); })},
      {"server.key", PemOf([&](BIO* out) {
         PEM_write_bio_PrivateKey(out, server_key.get(), nullptr, nullptr, 0,
                                  nullptr, nullptr);
       })}};
  for (const std::string& name : SharedTokenFileNames())
    files[name] = RandomHex(32) + "\n";
  for (const auto& [name, contents] : files) {
    if (!PathExists(JoinPath(folder, name))) continue;
    return FailedPrecondition(
        "{} exists, and may be in use. Choose another folder.",
        JoinPath(folder, name));
  }
  RETURN_IF_ERROR(CreateFolders(folder));
  for (const auto& [name, contents] : files)
    RETURN_IF_ERROR(WriteNewFile(JoinPath(folder, name), contents,
                                 name.ends_with(".pem") ? 0644 : 0600));
  return SyncFolder(folder);
}

}  // namespace lockstep
