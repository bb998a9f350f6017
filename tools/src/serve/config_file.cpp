#include "serve/config_file.hpp"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/detail/text_file.hpp"

namespace kvferry::tools {
namespace {

constexpr Bytes kLargestConfig = 1_MiB;
constexpr std::size_t kMostConfigNodes = 4096;
constexpr std::size_t kDeepestConfig = 8;

/// Sees a file's events before any tree is built, and throws YAML::Exception for one that would cost too much.
class ConfigGuard final : public YAML::EventHandler {
 public:
  /// yaml-cpp does not consume a token that cannot begin a node, and so finds empty documents there without end.
  void OnDocumentStart(YAML::Mark const& mark) override {
    if (std::exchange(documentStart_, mark.pos) == mark.pos) {
      throw YAML::Exception(mark, "there is a stray comma or bracket");
    }
  }
  void OnDocumentEnd() override { anchors_.clear(); }

  void OnNull(YAML::Mark const& mark, YAML::anchor_t anchor) override { addLeaf(mark, anchor, {1, 0}); }
  void OnScalar(YAML::Mark const& mark, std::string const& /*tag*/, YAML::anchor_t anchor,
                std::string const& value) override {
    addLeaf(mark, anchor, {1, value.size()});
  }
  void OnAlias(YAML::Mark const& mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor)) throw YAML::Exception(mark, "an alias is inside the value that it names");
    add(mark, anchors_[anchor]);
  }

  void OnSequenceStart(YAML::Mark const& mark, std::string const& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(mark, anchor);
  }
  void OnMapStart(YAML::Mark const& mark, std::string const& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  /// With every alias written out.
  struct Size {
    std::size_t nodes = 0;
    Bytes bytes = 0;
  };

  void add(YAML::Mark const& mark, Size size) {
    total_ = {total_.nodes + size.nodes, total_.bytes + size.bytes};
    if (total_.nodes > kMostConfigNodes || total_.bytes > kLargestConfig) {
      throw YAML::Exception(mark, fmt::format("it has more than {} values or {}, counting what aliases stand for",
                                              kMostConfigNodes, formatBytes(kLargestConfig)));
    }
  }

  void addLeaf(YAML::Mark const& mark, YAML::anchor_t anchor, Size size) {
    anchors_[anchor] = size;
    add(mark, size);
  }

  void open(YAML::Mark const& mark, YAML::anchor_t anchor) {
    if (open_.size() == kDeepestConfig) throw YAML::Exception(mark, "it is nested too deeply");
    open_.emplace_back(anchor, total_);
    add(mark, {1, 0});
  }

  void close() {
    auto const [anchor, before] = open_.back();
    open_.pop_back();
    anchors_[anchor] = {total_.nodes - before.nodes, total_.bytes - before.bytes};
  }

  int documentStart_ = -1;
  Size total_;
  std::vector<std::pair<YAML::anchor_t, Size>> open_;  ///< Lists and maps, each with the total before it.
  std::map<YAML::anchor_t, Size> anchors_;
};

std::vector<YAML::Node> documentsIn(std::string const& text) {
  std::istringstream input(text);
  YAML::Parser parser(input);
  ConfigGuard guard;
  while (parser.HandleNextDocument(guard)) {
  }
  auto documents = YAML::LoadAll(text);
  // Assigning to a node changes what it refers to, so the empty ones cannot be erased in place.
  std::vector<YAML::Node> filled;
  std::ranges::copy_if(documents, std::back_inserter(filled), [](auto const& each) { return !each.IsNull(); });
  return filled;
}

/// Escaped, so that a tab or a no-break space shows.
std::string quoteLine(std::string const& text, int index) {
  auto const lines = detail::split(text, '\n');
  if (index < 0 || index >= std::ssize(lines)) return {};
  return fmt::format(", in '{}'", detail::printable(detail::trim(lines[index], "\r"), 60));
}

}  // namespace

YAML::Node readConfigFile(std::string const& path) {
  auto const name = detail::printable(path);
  auto text = detail::readTextFile(path, kLargestConfig, detail::StrayBytes::Keep);
  // To YAML a lone CR ends a line. To yaml-cpp it does not, and a first comment would swallow the whole file.
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] != '\n') text[i] = '\n';
  }
  // yaml-cpp may hold some hundred bytes for each of these before its first event.
  if (std::cmp_greater(std::ranges::count_if(text, [](char c) { return c == '[' || c == '{' || c == ','; }),
                       16 * kMostConfigNodes)) {
    detail::fail(ErrorCode::InvalidArgument, "{} has too many brackets and commas for a config file", name);
  }
  try {
    auto const documents = documentsIn(text);
    if (documents.empty()) return YAML::Node(YAML::NodeType::Map);
    if (documents.size() > 1 || !documents.front().IsMap()) {
      detail::fail(ErrorCode::InvalidArgument, "{} must be one YAML document of 'key: value' lines", name);
    }
    return documents.front();
  } catch (YAML::Exception const& error) {
    detail::fail(ErrorCode::InvalidArgument, "{}:{}: not valid YAML: {}{}", name, error.mark.line + 1,
                 detail::printable(error.msg), quoteLine(text, error.mark.line));
  }
}

}  // namespace kvferry::tools
