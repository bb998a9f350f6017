#include <algorithm>
#include <boost/tokenizer.hpp>
#include <cctype>
#include <functional>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/rounding.hpp"
#include "replay/trace_text.hpp"
#include "replay/workload.hpp"

namespace kvferry::tools {
namespace {

using detail::printable;

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  detail::fail(ErrorCode::InvalidArgument, format, std::forward<Args>(args)...);
}

Tokens countFrom(std::string_view name, std::string const& text, Tokens least) {
  auto const count = parseCount(text);
  if (!count || *count < least || *count > detail::kMaxTokens) {
    refuse("{} is '{}', but must be a whole number from {} to {}, in plain digits", name, printable(text, 40), least,
           detail::kMaxTokens);
  }
  return *count;
}

/// Turns lines into requests, whose `arrival` is on the trace's own clock.
class Format {
 public:
  virtual ~Format() = default;

  /// Nothing for a line that is not a request.
  virtual std::optional<TraceRequest> read(std::string const& line) = 0;
};

class AzureCsv final : public Format {
 public:
  explicit AzureCsv(TraceOptions const& options) : needsTimes_(options.needsTimes) {}

  std::optional<TraceRequest> read(std::string const& line) override {
    if (header_.empty()) {
      findHeader(line);
      return std::nullopt;
    }
    auto const fields = split(line, delimiter_);
    if (fields.empty() || keysOf(fields) == header_) return std::nullopt;
    if (fields.size() > header_.size()) {
      refuse("the row has {} fields, but the header has {}: {}", fields.size(), header_.size(), printable(line, 80));
    }
    auto const field = [&](std::size_t index, std::string_view name) {
      if (index >= fields.size()) refuse("the row ends before its {}: {}", name, printable(line, 80));
      return fields[index];
    };
    auto const tokens = countFrom("ContextTokens", field(tokens_, "ContextTokens"), 1);
    if (generated_) countFrom("GeneratedTokens", field(*generated_, "GeneratedTokens"), 0);
    return TraceRequest{.arrival = time_ ? timeFrom(field(*time_, "TIMESTAMP")) : Duration{}, .tokens = tokens};
  }

 private:
  /// Without empty fields at the end, which spreadsheets add.
  static std::vector<std::string> split(std::string const& line, char delimiter) {
    boost::escaped_list_separator<char> const separator("", std::string(1, delimiter), "\"");
    std::vector<std::string> fields;
    for (auto const& field : boost::tokenizer(line, separator)) fields.push_back(trimmed(field));
    while (!fields.empty() && fields.back().empty()) fields.pop_back();
    return fields;
  }

  static std::vector<std::string> keysOf(std::vector<std::string> names) {
    for (auto& name : names) {
      std::erase_if(name, [](unsigned char c) { return std::isalnum(c) == 0; });
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    }
    return names;
  }

  std::optional<std::size_t> column(std::string_view key) const {
    if (std::ranges::count(header_, key) > 1) refuse("the header has the column '{}' twice", key);
    auto const found = std::ranges::find(header_, key);
    return found == header_.end() ? std::nullopt : std::optional<std::size_t>(found - header_.begin());
  }

  void findHeader(std::string const& line) {
    for (char const delimiter : {',', ';', '\t', '|'}) {
      header_ = keysOf(split(line, delimiter));
      auto const tokens = column("contexttokens");
      if (!tokens) continue;
      delimiter_ = delimiter;
      tokens_ = *tokens;
      generated_ = column("generatedtokens");
      time_ = column("timestamp");
      if (needsTimes_ && !time_) refuse("the header has no TIMESTAMP, which keeping the trace's pace needs");
      return;
    }
    header_.clear();
  }

  /// A date in a local spelling matters only if the times are used.
  Duration timeFrom(std::string const& text) const {
    if (auto const time = parseTime(text)) return *time;
    if (!needsTimes_ && text.find_first_of("0123456789") != std::string::npos) return {};
    refuse("TIMESTAMP is '{}', but must be like 2023-11-16 18:15:46.68, or a number of seconds", printable(text, 40));
  }

  bool needsTimes_;
  char delimiter_ = ',';
  std::vector<std::string> header_;
  std::size_t tokens_ = 0;
  std::optional<std::size_t> generated_;
  std::optional<std::size_t> time_;
};

class MooncakeJsonl final : public Format {
 public:
  explicit MooncakeJsonl(TraceOptions const& options) : options_(options) {}

  std::optional<TraceRequest> read(std::string const& line) override {
    auto const row = Json::parse(line, nullptr, false);
    if (!row.is_object()) refuse("it is not one whole JSON object: {}", printable(line, 80));
    if (!has(row, "input_length")) refuse("it has no input_length");
    TraceRequest request{.tokens = countFrom("input_length", textOf(row["input_length"]), 1)};
    if (has(row, "output_length")) countFrom("output_length", textOf(row["output_length"]), 0);
    if (has(row, "timestamp")) {
      request.arrival = timeFrom(textOf(row["timestamp"]));
    } else if (options_.needsTimes) {
      refuse("it has no timestamp, which keeping the trace's pace needs");
    }
    if (has(row, "hash_ids")) request.runs = runsFrom(row["hash_ids"], request.tokens);
    return request;
  }

 private:
  using Json = nlohmann::json;

  static bool has(Json const& row, char const* key) { return row.contains(key) && !row[key].is_null(); }

  static std::string textOf(Json const& value) {
    if (value.is_structured()) return value.is_array() ? "[...]" : "{...}";
    return value.is_string() ? trimmed(value.get_ref<std::string const&>()) : value.dump();
  }

  static Duration timeFrom(std::string const& text) {
    auto const time = parseTime(text + "e-3");
    if (!time) refuse("timestamp is '{}', but must be a number of milliseconds", printable(text, 40));
    return *time;
  }

  std::vector<TokenId> runsFrom(Json const& ids, Tokens tokens) {
    if (!ids.is_array()) refuse("hash_ids is '{}', but must be a list", printable(textOf(ids), 40));
    if (ids.empty()) return {};
    auto const needed = detail::divideUp<Tokens>(tokens, options_.runTokens);
    if (ids.size() != needed && ids.size() != tokens / options_.runTokens) {
      refuse("it has {} hash_ids for {} tokens, but needs {} if each stands for {} (see --hash-tokens)", ids.size(),
             tokens, needed, options_.runTokens);
    }
    std::vector<TokenId> runs;
    for (auto const& id : ids) {
      if (!id.is_number() && !id.is_string()) refuse("hash_ids holds '{}', which is not an id", textOf(id));
      auto key = textOf(id);
      if (id.is_number_float() && key.ends_with(".0")) key.resize(key.size() - 2);
      auto const [entry, isNew] = numbers_.try_emplace(std::move(key), next_);
      next_ += isNew ? 1 : 0;
      runs.push_back(entry->second);
    }
    if (runs.size() < needed) runs.push_back(next_++);
    return runs;
  }

  TraceOptions options_;
  std::unordered_map<std::string, TokenId> numbers_;
  TokenId next_ = 0;
};

std::unique_ptr<Format> formatOf(std::string const& firstLine, TraceOptions const& options) {
  auto const first = trimmed(firstLine).front();
  if (first == '[') refuse("this is a JSON array, but a trace has one object on each line: try jq -c '.[]'");
  if (first == '{') return std::make_unique<MooncakeJsonl>(options);
  return std::make_unique<AzureCsv>(options);
}

}  // namespace

Workload readTrace(std::string const& file, TraceOptions const& options) {
  LineReader lines(file);
  Workload workload{.runTokens = options.runTokens};
  try {
    std::unique_ptr<Format> format;
    while (workload.requests.size() < options.limit) {
      auto const line = lines.next();
      if (!line) break;
      if (!format) format = formatOf(*line, options);
      if (auto request = format->read(*line)) workload.requests.push_back(std::move(*request));
    }
  } catch (Error const& error) {
    refuse("{}, line {}: {}", printable(file), lines.number(), error.what());
  }
  if (workload.requests.empty()) {
    refuse("{} has no requests: a trace is CSV with a ContextTokens column, or JSON lines with input_length",
           printable(file));
  }
  if (options.needsTimes) std::ranges::stable_sort(workload.requests, {}, &TraceRequest::arrival);
  auto const origin = workload.requests.front().arrival;
  for (auto& request : workload.requests) request.arrival -= origin;
  return workload;
}

}  // namespace kvferry::tools
