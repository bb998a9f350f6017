#include <yaml-cpp/yaml.h>

#include <set>
#include <sstream>

#include "api/routes.hpp"
#include "kvferry/detail/server.hpp"
#include "server/serve.hpp"

namespace kvferry::test {
namespace {

using Names = std::set<std::string>;

json toJson(YAML::Node const& node) {
  if (node.IsScalar()) return node.Scalar();
  auto value = node.IsMap() ? json::object() : json::array();
  for (auto const& item : node) {
    if (node.IsMap()) value[item.first.Scalar()] = toJson(item.second);
    if (node.IsSequence()) value.push_back(toJson(item));
  }
  return value;
}

json const& openApi() {
  static json const document = toJson(YAML::LoadFile(KVFERRY_TEST_DOCS "/openapi.yaml"));
  return document;
}

json const& resolved(json const& node) {
  return node.contains("$ref") ? openApi().at(json::json_pointer(node["$ref"].get<std::string>().substr(1))) : node;
}

bool hasType(json const& value, std::string const& type) {
  return type == "integer" ? value.is_number_integer() : type == value.type_name();
}

/// Stricter than JSON Schema, in that a field that is not listed fails.
void expectFits(json const& value, json const& reference, std::string const& where) {
  auto const& schema = resolved(reference);
  ASSERT_TRUE(hasType(value, schema.at("type"))) << where << " is " << value;
  if (schema.contains("enum")) {
    EXPECT_EQ(std::count(schema["enum"].begin(), schema["enum"].end(), value), 1) << where << " is " << value;
  }
  for (auto const& name : schema.value("required", json::array()))
    EXPECT_TRUE(value.contains(name)) << where << " lacks " << name;
  if (!value.is_structured()) return;
  for (auto const& [name, member] : value.items()) {
    if (schema.contains("properties")) {
      ASSERT_TRUE(schema["properties"].contains(name)) << where << " has the undocumented field " << name;
      expectFits(member, schema["properties"][name], where + "." + name);
    } else if (auto const* key = value.is_array() ? "items" : "additionalProperties"; schema.contains(key)) {
      expectFits(member, schema[key], where + "." + name);
    }
  }
}

std::string lowered(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(c));
  return text;
}

Names queryOf(json const& item, json const& operation) {
  Names names;
  for (auto const* const holder : {&item, &operation}) {
    for (auto const& parameter : holder->value("parameters", json::array())) {
      if (resolved(parameter).at("in") == "query") names.insert(resolved(parameter).at("name"));
    }
  }
  return names;
}

Names fieldsOf(json const& operation) {
  Names names;
  if (!operation.contains("requestBody")) return names;
  auto const fields = resolved(operation["requestBody"])
                          .value("/content/application~1json/schema/properties"_json_pointer, json::object());
  for (auto const& field : fields.items()) names.insert(field.key());
  return names;
}

std::string manual() { return readFile(KVFERRY_TEST_DOCS "/server.md"); }

/// The lines of a page's code blocks in `language`.
Words codeIn(std::string const& language, std::string const& page = manual()) {
  Words lines;
  std::istringstream text(page);
  bool inside = false;
  for (std::string line; std::getline(text, line);) {
    if (inside && line != "```") lines.push_back(line + "\n");
    if (line.starts_with("```")) inside = line == "```" + language;
  }
  return lines;
}

std::string joined(Words const& lines) {
  std::string text;
  for (auto const& line : lines) text += line;
  return text;
}

TEST(OpenApi, HasExactlyTheRoutesWithTheirFieldsAndParameters) {
  std::map<std::string, std::pair<Names, Names>> served;
  for (auto const& entry : server::routeTable()) {
    auto const& route = entry.shape;
    std::string const path(route.path);
    served[lowered(std::string(route.method)) + " " + path] = {Names(route.fields.begin(), route.fields.end()),
                                                               Names(route.query.begin(), route.query.end())};
    EXPECT_NE(manual().find("`" + std::string(route.method) + " " + path + "`"), std::string::npos) << path;
  }
  decltype(served) documented;
  for (auto const& [path, item] : openApi().at("paths").items()) {
    for (auto const& [method, operation] : item.items()) {
      if (method != "parameters") documented[method + " " + path] = {fieldsOf(operation), queryOf(item, operation)};
    }
  }
  EXPECT_EQ(served, documented);
}

void expectToPrintWhatItSays(std::string const& page) {
  if (Process({"sh", "-c", "command -v curl && command -v jq"}).wait() != 0) GTEST_SKIP() << "it needs curl and jq";
  auto const lines = codeIn("bash", page);
  std::filesystem::path const scratch = testing::TempDir() + "kvferry-" + detail::randomId();
  std::filesystem::create_directory(scratch);
  Process shell(
      {"bash", "-euo", "pipefail", "-c", "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + joined(lines)},
      {"PATH=" + programFolder().string() + ":" + std::getenv("PATH"), "TMPDIR=" + scratch.string(), "no_proxy=*"});
  int compared = 0;
  for (auto const& line : lines) {
    auto const comment = line.find("    # ");
    if (comment == std::string::npos) continue;
    EXPECT_EQ(shell.readLine() + "\n", line.substr(comment + 6));
    ++compared;
  }
  EXPECT_GE(compared, 5);
  EXPECT_EQ(shell.wait(), 0);
  std::filesystem::remove_all(scratch);
}

TEST(Manual, WalkThroughPrintsWhatItSays) { expectToPrintWhatItSays(manual()); }

TEST(Manual, WalkThroughOfReusePrintsWhatItSays) { expectToPrintWhatItSays(readFile(KVFERRY_TEST_DOCS "/reuse.md")); }

TEST(Manual, NamesEveryOptionAndMetric) {
  auto const text = manual();
  Process help({programFolder() / "kvferry", "serve", "--help"});
  int options = 0;
  for (std::string line; !(line = help.readLine()).starts_with("Every option");) {
    auto const start = line.find_first_not_of(' ');
    if (start > 10 || line.compare(start, 2, "--") != 0) continue;
    EXPECT_NE(text.find(line.substr(start, line.find(' ', start) - start)), std::string::npos) << line;
    ++options;
  }
  EXPECT_GT(options, 30);

  auto const monitoring = readFile(KVFERRY_TEST_DOCS "/monitoring.md");
  std::istringstream metrics(Serve().call("GET", "/metrics").body);
  for (std::string line; std::getline(metrics, line);) {
    if (!line.starts_with("# TYPE kvferry_")) continue;
    EXPECT_NE(monitoring.find("`" + line.substr(15, line.find(' ', 15) - 15) + "`"), std::string::npos) << line;
  }
}

TEST(Manual, ConfigFileIsAccepted) {
  ScratchFile const config(joined(codeIn("yaml")));
  auto const status = Serve({"--config", config.path(), "--memory", "host"}).get("/v1/status");
  EXPECT_EQ(status["role"], "context");
  EXPECT_EQ(status["parallel"], "tp=2");
}

}  // namespace

void expectDocumented(std::string const& method, std::string const& target, Reply const& reply) {
  auto path = target.substr(0, target.find('?'));
  std::string const sequences = "/v1/sequences/";
  if (path.starts_with(sequences))
    path.replace(sequences.size(), path.find('/', sequences.size()) - sequences.size(), "{id}");
  auto const& response = reply.status == 200
                             ? resolved(openApi().at("paths").at(path).at(lowered(method)).at("responses").at("200"))
                             : openApi().at("components").at("responses").at("Error");
  auto const content = response.at("content").begin();
  EXPECT_NE(reply.header.find("Content-Type: " + content.key()), std::string::npos) << reply.header;
  if (content.key() == "application/json") expectFits(reply.parsed(), content->at("schema"), method + " " + path);
}

}  // namespace kvferry::test
