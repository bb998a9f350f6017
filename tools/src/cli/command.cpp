#include "cli/command.hpp"

#include <algorithm>
#include <cmath>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::tools {
namespace {

using detail::fail;
using detail::printable;

bool parseBool(std::string_view text) {
  if (text == "true" || text == "1" || text == "yes" || text == "on") return true;
  if (text == "false" || text == "0" || text == "no" || text == "off") return false;
  fail(ErrorCode::InvalidArgument, "'{}' is neither true nor false", printable(text));
}

double parseDouble(std::string_view text) {
  auto const value = detail::toNumber<double>(text);
  if (!value || !std::isfinite(*value)) fail(ErrorCode::InvalidArgument, "'{}' is not a number", printable(text));
  return *value;
}

}  // namespace

std::uint64_t parseWholeNumber(std::string_view text, std::uint64_t least, std::uint64_t most) {
  auto const value = detail::toNumber<std::uint64_t>(text);
  if (!value || *value < least || *value > most) {
    fail(ErrorCode::InvalidArgument, "'{}' is not a whole number from {} to {}", printable(text), least, most);
  }
  return *value;
}

Syntax<std::string> textSyntax(std::string_view placeholder) {
  return {placeholder, [](std::string_view text) { return std::string(text); }, std::identity{}};
}

Syntax<std::string> syntaxOf(std::string const& /*type*/) { return textSyntax("TEXT"); }

Syntax<bool> syntaxOf(bool /*type*/) {
  return {"BOOL", parseBool, [](bool value) { return value ? "true" : "false"; }};
}

Syntax<double> syntaxOf(double /*type*/) {
  return {"X", parseDouble, [](double value) { return fmt::format("{}", value); }};
}

Syntax<Duration> syntaxOf(Duration /*type*/) { return {"TIME", parseDuration, formatDuration}; }

Syntax<Memory> syntaxOf(Memory /*type*/) {
  return {"MEMORY", [](std::string_view text) { return Memory(text); }, &Memory::toString};
}

Syntax<KvDtype> syntaxOf(KvDtype /*type*/) { return nameSyntax("TYPE", parseKvDtype); }

Syntax<Path> syntaxOf(Path /*type*/) { return nameSyntax("PATH", parsePath); }

Syntax<Topology> syntaxOf(Topology const& /*type*/) { return {"TOPOLOGY", Topology::parse, &Topology::toString}; }

Syntax<std::vector<Link>> linksSyntax() {
  auto const parse = [](std::string_view text) {
    std::vector<Link> links;
    for (auto const name : detail::split(text, ',')) links.push_back(parseLink(detail::trim(name)));
    return links;
  };
  auto const show = [](std::vector<Link> const& links) {
    return detail::joinEach(links, ",", [](Link link) { return toString(link); });
  };
  return {"LINKS", parse, show};
}

Syntax<Bytes> sizeSyntax() { return {"SIZE", parseBytes, formatBytes}; }

void Option::set(std::string_view text) {
  detail::prefixErrors(name, [&] { store(text); });
  given = true;
}

Option* Command::find(std::string_view optionName) {
  auto const found = std::ranges::find(options_, optionName, &Option::name);
  return found == options_.end() ? nullptr : &*found;
}

bool Command::given(std::string_view optionName) {
  auto const* found = find(optionName);
  if (found == nullptr) fail(ErrorCode::Internal, "'{}' has no option {}", name, optionName);
  return found->given;
}

}  // namespace kvferry::tools
