#include "tls/certificates.hpp"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <array>

#include "http/hosts.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/server.hpp"
#include "kvferry/detail/sha256.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/text_file.hpp"

namespace kvferry::server {
namespace {

constexpr std::string_view kAuthorityLabel = "kvferry https authority 1";
constexpr Bytes kLargestPemFile = 4_MiB;

/// Ed25519, since any 32 bytes are a key and its signatures are deterministic.
Owned<EVP_PKEY> deriveKey(std::string_view secret) {
  auto const seed = detail::hmac(secret, kAuthorityLabel);
  Owned<EVP_PKEY> key(EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, seed.data(), seed.size()));
  requireOpenSsl(key != nullptr);
  return key;
}

/// Names differ between secrets, so that a client can trust several and say which.
std::string authorityNameFor(EVP_PKEY* key) {
  std::array<std::uint8_t, 32> publicKey{};
  auto size = publicKey.size();
  requireOpenSsl(EVP_PKEY_get_raw_public_key(key, publicKey.data(), &size) == 1);
  return "kvferry authority " + detail::toHex(std::span(publicKey).first(8));
}

struct Extension {
  int id;
  std::string value;  ///< As in openssl.cnf.
};

/// Self-signed if there is no `issuer`. It never expires: trust in it ends with its secret, and clocks cannot matter.
Owned<X509> makeCertificate(std::string const& name, EVP_PKEY* key, X509* issuer, EVP_PKEY* issuerKey,
                            std::vector<Extension> const& extensions) {
  Owned<X509> owned(X509_new());
  auto* const made = owned.get();
  requireOpenSsl(made != nullptr);
  std::uint64_t const serial = issuer != nullptr ? detail::randomWord() | 1U : 1;
  if (issuer == nullptr) issuer = made;
  requireOpenSsl(X509_set_version(made, X509_VERSION_3) == 1 &&
                 ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), serial) == 1 &&
                 X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", V_ASN1_UTF8STRING,
                                            reinterpret_cast<unsigned char const*>(name.c_str()), -1, -1, 0) == 1 &&
                 X509_set_issuer_name(made, X509_get_subject_name(issuer)) == 1 &&
                 ASN1_TIME_set_string_X509(X509_getm_notBefore(made), "19700101000000Z") == 1 &&
                 ASN1_TIME_set_string_X509(X509_getm_notAfter(made), "99991231235959Z") == 1 &&
                 X509_set_pubkey(made, key) == 1);
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer, made, nullptr, nullptr, 0);
  for (auto const& [id, value] : extensions) {
    std::unique_ptr<X509_EXTENSION, void (*)(X509_EXTENSION*)> const extension(
        X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str()), X509_EXTENSION_free);
    requireOpenSsl(extension && X509_add_ext(made, extension.get(), -1) == 1);
  }
  requireOpenSsl(X509_sign(made, issuerKey, nullptr) > 0);
  return owned;
}

Owned<BIO> openPem(std::string const& path) {
  auto const text = detail::readTextFile(path, kLargestPemFile, detail::StrayBytes::Keep);
  Owned<BIO> input(BIO_new(BIO_s_mem()));
  auto const size = static_cast<int>(text.size());
  requireOpenSsl(input && BIO_write(input.get(), text.data(), size) == size);
  ERR_clear_error();
  return input;
}

/// Without this OpenSSL would ask on the terminal.
int givePassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*context*/) { return -1; }

}  // namespace

Authority::Authority(std::string_view secret)
    : key_(deriveKey(secret)),
      certificate_(makeCertificate(authorityNameFor(key_.get()), key_.get(), nullptr, key_.get(),
                                   {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                                    {NID_key_usage, "critical,keyCertSign"},
                                    {NID_subject_key_identifier, "hash"}})) {}

std::string Authority::toPem() const {
  Owned<BIO> const output(BIO_new(BIO_s_mem()));
  requireOpenSsl(output && PEM_write_bio_X509(output.get(), certificate()) == 1);
  char* text = nullptr;
  auto const size = BIO_get_mem_data(output.get(), &text);
  return {text, static_cast<std::size_t>(size)};
}

Owned<X509> Authority::issue(EVP_PKEY* key, std::span<std::string const> hosts) const {
  auto names = fmt::format("DNS:{}", kAnyServerName);
  for (auto const& host : hosts) {
    names += fmt::format(",{}:{}", isNumericHost(host) ? "IP" : "DNS", host.substr(0, host.find('%')));
  }
  return makeCertificate("kvferry server", key, certificate(), key_.get(),
                         {{NID_basic_constraints, "critical,CA:FALSE"},
                          {NID_key_usage, "critical,digitalSignature"},
                          {NID_ext_key_usage, "serverAuth"},
                          {NID_authority_key_identifier, "keyid"},
                          {NID_subject_alt_name, names}});
}

std::vector<Owned<X509>> readCertificates(std::string const& path) {
  auto const input = openPem(path);
  std::vector<Owned<X509>> certificates;
  while (Owned<X509> next{PEM_read_bio_X509(input.get(), nullptr, givePassphrase, nullptr)}) {
    certificates.push_back(std::move(next));
  }
  bool const atEnd = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  auto const reason = takeOpenSslReason();
  if (!atEnd) {
    detail::fail(ErrorCode::InvalidArgument, "certificate {} of '{}' is damaged: {}", certificates.size() + 1,
                 detail::printable(path), reason);
  }
  if (certificates.empty()) {
    detail::fail(ErrorCode::InvalidArgument, "'{}' holds no certificate in PEM form (-----BEGIN CERTIFICATE-----)",
                 detail::printable(path));
  }
  return certificates;
}

Owned<EVP_PKEY> readPrivateKey(std::string const& path) {
  Owned<EVP_PKEY> key(PEM_read_bio_PrivateKey(openPem(path).get(), nullptr, givePassphrase, nullptr));
  ERR_clear_error();
  if (!key) {
    detail::fail(ErrorCode::InvalidArgument, "'{}' holds no private key in PEM form that needs no passphrase",
                 detail::printable(path));
  }
  return key;
}

}  // namespace kvferry::server

namespace kvferry::detail {

std::string authorityCertificate(std::string_view secret) { return server::Authority(secret).toPem(); }

}  // namespace kvferry::detail
