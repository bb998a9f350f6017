#include "cli/secret_file.hpp"
#include "commands.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/server.hpp"

namespace kvferry::tools {
namespace {

struct CertificateArguments {
  std::string secretFile;
};

int runCertificate(CertificateArguments const& arguments) {
  useSecretFile(arguments.secretFile);
  auto const secrets = detail::secretsFromEnvironment();
  if (secrets.empty()) {
    detail::fail(ErrorCode::InvalidArgument,
                 "the certificate follows from the servers' secret: set KVFERRY_SECRET, or give --secret-file");
  }
  for (auto const& secret : secrets) fmt::print("{}", detail::authorityCertificate(secret));
  return 0;
}

}  // namespace

void declareCertificate(Command& command) {
  command.name = "certificate";
  command.help = "Print the certificate with which curl or Prometheus verifies the servers that have a secret";
  command.footer = "It asks no server, and its output is not secret.\nExample: kvferry certificate > kvferry.pem";
  auto& arguments = command.keep<CertificateArguments>();
  command.option("--secret-file", arguments.secretFile, "The servers' secrets. Or set KVFERRY_SECRET").placeholder =
      "FILE";
  command.run = [&arguments] { return runCertificate(arguments); };
}

}  // namespace kvferry::tools
