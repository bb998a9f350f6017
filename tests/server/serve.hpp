#pragma once

#include <nlohmann/json.hpp>

#include "support/expect.hpp"
#include "support/process.hpp"
#include "support/raw_socket.hpp"
#include "support/reference.hpp"

namespace kvferry::test {

using nlohmann::json;

/// 4 layers of K and V, 4 heads, 16 bytes a cell.
inline constexpr char const* kModel = "layers=4,kv_heads=4,head_size=8";

struct Reply {
  int status = 0;
  std::string header;
  std::string body;

  static Reply parse(std::string const& text);
  json parsed() const { return json::parse(body); }

  /// Whether it is this error, and its message holds `phrase`.
  testing::AssertionResult is(int expected, std::string_view code, std::string_view phrase = {}) const;
};

/// Fails the test unless docs/openapi.yaml allows this answer to this request.
void expectDocumented(std::string const& method, std::string const& target, Reply const& reply);

/// A real `kvferry serve` process on free ports, with a small cache of kModel unless the arguments say otherwise.
/// If it is still running at the end, it must exit cleanly on SIGTERM.
class Serve {
 public:
  explicit Serve(Words const& arguments = {}, Words const& variables = {});
  ~Serve();

  static Words commandWith(Words const& arguments);

  /// A request as bytes, after which the server closes. Each of `headers` ends in CRLF.
  static std::string format(std::string const& method, std::string const& target, std::string const& body = {},
                            std::string const& headers = {});

  Reply call(std::string const& method, std::string const& target, std::string const& body = {},
             std::string const& headers = {}) const;

  /// These throw unless the status is 200.
  json get(std::string const& target) const;
  json post(std::string const& target, json const& body = json::object()) const;

  /// Allocates and PUTs. Gives the sequence's path.
  std::string fill(json const& request, std::string const& bytes) const;

  /// Starts a fetch, and waits for its end.
  json fetch(json const& request) const;

  /// An attachment, which lasts as long as the socket.
  RawSocket attachEngine() const;

  /// -1 if there is no such sample.
  double metric(std::string const& sample) const;

  /// Whether it comes to hold no sequence, transfer, used block or staging slot.
  testing::AssertionResult holdsNothing() const;

  /// Its exit code.
  int stop(int signal);

  Process process;
  json ready;
  std::string url;
  std::uint16_t port = 0;

 private:
  bool stopped_ = false;
};

inline std::string pathOf(json const& sequence) { return "/v1/sequences/" + sequence.at("id").get<std::string>(); }

/// A request up to its body. `headers` does not end in CRLF.
std::string headerOf(std::string const& method, std::string const& target, std::string const& headers);
std::string chunked(std::string const& body);
Reply sendRaw(Serve const& server, std::string const& bytes);

testing::AssertionResult refusesToStart(Words const& arguments, int code, std::string const& phrase,
                                        Words const& variables = {});

std::string repeated(std::string_view text, std::size_t times);

/// 0, 1, 2 and so on.
std::vector<std::int32_t> prompt(std::size_t length);

/// The body of a PUT or GET, from the reference's arithmetic alone.
std::string shardOf(std::uint64_t request, Tokens tokens, ReferenceRank const& rank = {}, Tokens startToken = 0,
                    CacheSpec const& spec = CacheSpec::fromModel(kModel));

}  // namespace kvferry::test
