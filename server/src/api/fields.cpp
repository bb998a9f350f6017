#include "api/fields.hpp"

#include <algorithm>
#include <set>

#include "kvferry/detail/base64.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/suggest.hpp"
#include "kvferry/transceiver.hpp"

namespace kvferry::server {
namespace {

using detail::fail;
using detail::printable;
using nlohmann::json;

constexpr int kMaxDepth = 8;
constexpr std::size_t kMaxStructures = 256;
constexpr std::size_t kMaxValues = 65536 + kMaxStructures;  ///< A ticket from each rank of the largest topology.
constexpr std::size_t kMaxTextBytes = 1024;
constexpr char const* kTokensField = "tokens";

bool isText(json const& value) { return value.is_string(); }
bool isShortText(json const& value) {
  return isText(value) && value.get_ref<std::string const&>().size() <= kMaxTextBytes;
}
bool isCount(json const& value) { return value.is_number_unsigned() && value.get<Tokens>() <= detail::kMaxTokens; }

bool isTokenId(json const& value) {
  if (value.is_number_unsigned()) return std::in_range<TokenId>(value.get<std::uint64_t>());
  return value.is_number_integer() && std::in_range<TokenId>(value.get<std::int64_t>());
}

/// Follows the parser, so that its tree stays small whatever the body: token ids go to a list of their own, and all
/// else is counted.
class TreeFilter {
 public:
  explicit TreeFilter(std::vector<TokenId>& tokenIds) : tokenIds_(tokenIds) {}

  /// Whether the tree keeps `value`.
  bool operator()(int depth, json::parse_event_t event, json const& value) {
    using Event = json::parse_event_t;
    if (event == Event::array_end || event == Event::object_end) return true;
    if (event == Event::value) {
      if (inTokens_ && depth == 2 && isTokenId(value)) {
        tokenIds_.push_back(value.get<TokenId>());
        return false;
      }
      if (++values_ > kMaxValues) {
        fail(ErrorCode::InvalidArgument, "the JSON has more than {} values other than 32-bit ids in `tokens`",
             kMaxValues);
      }
      return true;
    }
    if (depth > kMaxDepth || (depth == kMaxDepth && event != Event::key) || ++structures_ > kMaxStructures) {
      fail(ErrorCode::InvalidArgument,
           "the JSON is nested more than {} deep, or has more than {} lists, objects and keys", kMaxDepth,
           kMaxStructures);
    }
    if (event == Event::key) noteKey(depth, value.get_ref<std::string const&>());
    return true;
  }

 private:
  void noteKey(int depth, std::string const& key) {
    inTokens_ = depth == 1 && key == kTokensField;
    // Whatever checked the body on its way here may have taken the other one.
    if (depth == 1 && !fields_.insert(key).second)
      fail(ErrorCode::InvalidArgument, "`{}` is given twice", printable(key));
  }

  std::vector<TokenId>& tokenIds_;
  std::set<std::string> fields_;
  bool inTokens_ = false;
  std::size_t structures_ = 0;
  std::size_t values_ = 0;
};

json parseObject(std::string_view body, std::vector<TokenId>& tokenIds) {
  if (body.find_first_not_of(" \t\r\n") == std::string_view::npos) return json::object();
  try {
    auto value = json::parse(body, TreeFilter(tokenIds));
    if (!value.is_object())
      fail(ErrorCode::InvalidArgument, "the body must be a JSON object, not a JSON {}", value.type_name());
    return value;
  } catch (json::exception const& error) {
    std::string_view const what = error.what();
    fail(ErrorCode::InvalidArgument, "the body is not valid JSON: {}", printable(what.substr(what.find(' ') + 1)));
  }
}

template <bool (*Fits)(json const&)>
bool isListOf(json const& value) {
  return value.is_array() && !value.empty() && std::all_of(value.begin(), value.end(), Fits);
}

template <class Value>
std::optional<Value> convert(json const* value) {
  return value != nullptr ? std::optional(value->get<Value>()) : std::nullopt;
}

}  // namespace

void requireKnown(std::string_view what, std::string_view name, std::span<std::string_view const> known) {
  if (std::ranges::find(known, name) != known.end()) return;
  fail(ErrorCode::InvalidArgument, "unknown {} '{}': {}", what, printable(name),
       known.empty() ? "this route takes none" : fmt::format("did you mean '{}'?", detail::nearestName(name, known)));
}

Fields::Fields(std::string_view body, std::span<std::string_view const> known) : object_(parseObject(body, tokenIds_)) {
  for (auto const& item : object_.items()) requireKnown("field", item.key(), known);
  if (auto const given = texts("tickets")) {
    std::vector<Ticket> tickets;
    for (auto const& text : *given) tickets.push_back(Ticket::parse(text));
    ticket_ = Ticket::merge(tickets);
  }
  if (auto const given = texts("descriptors")) {
    descriptors_.emplace();
    for (auto const& text : *given) descriptors_->push_back(Descriptor::parse(text));
  }
}

json const* Fields::find(char const* name, std::string_view expected, bool (*fits)(json const&)) const {
  auto const found = object_.find(name);
  if (found == object_.end() || found->is_null()) return nullptr;
  if (!fits(*found)) fail(ErrorCode::InvalidArgument, "`{}` must be {}", name, expected);
  return &*found;
}

std::optional<std::string> Fields::text(char const* name) const {
  return convert<std::string>(find(name, "a string of at most 1024 bytes", isShortText));
}

std::optional<std::string> Fields::identifier(char const* name) const {
  auto const* value = find(name, "a string of 1 to 256 characters, or a whole number", [](json const& v) {
    return (isShortText(v) && !v.get_ref<std::string const&>().empty()) || v.is_number_integer();
  });
  return value != nullptr && value->is_number() ? value->dump() : convert<std::string>(value);
}

std::optional<std::vector<std::string>> Fields::texts(char const* name) const {
  return convert<std::vector<std::string>>(find(name, "a list of one or more strings", isListOf<isText>));
}

std::optional<std::string> Fields::payload(char const* name) const {
  auto const* value = find(name, "a string in base64", isText);
  if (value == nullptr) return std::nullopt;
  auto const& text = value->get_ref<std::string const&>();
  auto bytes = text.size() <= 2 * kMaxPayloadBytes ? detail::fromBase64(text) : std::nullopt;
  if (!bytes || bytes->size() > kMaxPayloadBytes) {
    fail(ErrorCode::InvalidArgument, "`{}` must be at most {}, in padded base64", name, formatBytes(kMaxPayloadBytes));
  }
  return bytes;
}

std::optional<Tokens> Fields::count(char const* name) const {
  return convert<Tokens>(find(name, "a whole number from 0 to 2^30", isCount));
}

std::vector<TokenId> const& Fields::tokenIds() const {
  // The ids were taken out of the list as it was parsed, so anything left in it is not one.
  constexpr std::string_view kExpected = "a list of one or more 32-bit token ids; for a count use `num_tokens`";
  bool const given = find(kTokensField, kExpected, [](json const& v) { return v.is_array() && v.empty(); }) != nullptr;
  if (given && tokenIds_.empty()) fail(ErrorCode::InvalidArgument, "`{}` must be {}", kTokensField, kExpected);
  return tokenIds_;
}

std::optional<Range> Fields::range(char const* name) const {
  auto const* value =
      find(name, "[first, one past the last]", [](json const& v) { return isListOf<isCount>(v) && v.size() == 2; });
  if (value == nullptr) return std::nullopt;
  return Range{value->front().get<std::uint32_t>(), value->back().get<std::uint32_t>()};
}

std::optional<Duration> Fields::duration(char const* name) const {
  auto const* value = find(name, "a duration such as \"30s\", or a number of seconds",
                           [](json const& v) { return isShortText(v) || v.is_number(); });
  if (value == nullptr) return std::nullopt;
  return detail::prefixErrors(fmt::format("`{}`", name), [&] {
    auto const duration =
        parseDuration(value->is_string() ? value->get<std::string>() : fmt::format("{:f}", value->get<double>()));
    if (duration <= Duration::zero()) fail(ErrorCode::InvalidArgument, "it must be longer than 0");
    return duration;
  });
}

bool Fields::flag(char const* name) const {
  return convert<bool>(find(name, "true or false", [](json const& v) { return v.is_boolean(); })).value_or(false);
}

}  // namespace kvferry::server
