#include "support/process.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <nlohmann/json.hpp>

#include "kvferry/detail/fail.hpp"

namespace kvferry::test {

using detail::FileDescriptor;

std::filesystem::path programFolder() { return std::filesystem::read_symlink("/proc/self/exe").parent_path(); }

Process::Process(Words const& command, Words const& variables) {
  std::array<int, 2> pipe{};
  if (::pipe2(pipe.data(), O_CLOEXEC) != 0) detail::failSystem("cannot make a pipe");
  output_ = FileDescriptor(pipe[0]);
  FileDescriptor const output(pipe[1]);
  FileDescriptor const input(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  FileDescriptor const errors(::open(log_.path().c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  child_.emplace(Child::Options{command, variables, "KVFERRY_", input.get(), output.get(), errors.get()});
}

Process::~Process() {
  child_.reset();
  if (testing::Test::HasFailure()) std::fputs(log().c_str(), stderr);
}

std::string Process::readLine() {
  if (auto const line = readLineFrom(output_)) return *line;
  throw std::runtime_error("the process printed no line: " + log());
}

int Process::wait(Duration limit) {
  if (auto const exitCode = child_->wait(limit)) return *exitCode;
  throw std::runtime_error("the process did not end: " + log());
}

Finished::Finished(Words const& command, Words const& variables, Duration limit) {
  ScratchFile const output;
  Process process(Words{"sh", "-c", R"(exec "$@" >"$0")", output.path()} + command, variables);
  exitCode = process.wait(limit);
  out = output.read();
  err = process.log();
}

nlohmann::json Finished::parsed() const { return nlohmann::json::parse(out); }

Finished runShell(std::string const& script) {
  // timeout asks before it kills, which lets mpirun end its ranks.
  return Finished({"timeout", "-k", "5", "120", "sh", "-c", script}, {"KV=" + (programFolder() / "kvferry").string()},
                  std::chrono::seconds(130));
}

testing::AssertionResult mentions(std::string const& text, std::string_view phrase) {
  if (text.find(phrase) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << phrase << "' is not in:\n" << text;
}

std::size_t countOf(std::string_view text, std::string_view phrase) {
  std::size_t count = 0;
  for (auto at = text.find(phrase); at != std::string_view::npos; at = text.find(phrase, at + 1)) ++count;
  return count;
}

}  // namespace kvferry::test
