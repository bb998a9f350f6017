#include "cli/secret_file.hpp"
#include "commands.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/server.hpp"

namespace kvferry::tools {
namespace {

int runCertificate(std::string const& secretFile) {
  useSecretFile(secretFile);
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
  auto& secretFile = command.keep<std::string>();
  command.option("--secret-file", secretFile, "The servers' secrets. Or set KVFERRY_SECRET", textSyntax("FILE"));
  command.run = [&secretFile] { return runCertificate(secretFile); };
}

}  // namespace kvferry::tools
