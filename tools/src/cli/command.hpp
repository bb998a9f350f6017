#pragma once

#include <concepts>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/link.hpp"
#include "kvferry/memory.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/spec.hpp"
#include "kvferry/topology.hpp"
#include "kvferry/units.hpp"

namespace kvferry::tools {

/// How a type is read from an argument, and shown as a default. parse() throws InvalidArgument.
template <class Value>
struct Syntax {
  std::string_view placeholder;
  std::function<Value(std::string_view)> parse;
  std::function<std::string(Value const&)> show;
};

Syntax<std::string> syntaxOf(std::string const& /*type*/);
Syntax<bool> syntaxOf(bool /*type*/);
Syntax<double> syntaxOf(double /*type*/);
Syntax<Duration> syntaxOf(Duration /*type*/);
Syntax<Memory> syntaxOf(Memory /*type*/);
Syntax<KvDtype> syntaxOf(KvDtype /*type*/);
Syntax<Path> syntaxOf(Path /*type*/);
Syntax<Topology> syntaxOf(Topology const& /*type*/);

/// Any text, which the help shows as `placeholder`, a literal.
Syntax<std::string> textSyntax(std::string_view placeholder);

/// "512MiB". Bytes is a plain integer type, so this must be asked for.
Syntax<Bytes> sizeSyntax();

/// "rdma,cuda-ipc", as one value.
Syntax<std::vector<Link>> linksSyntax();

/// For an enum that has a toString().
template <class Value>
Syntax<Value> nameSyntax(std::string_view placeholder, Value (*parse)(std::string_view)) {
  return {placeholder, parse, [](Value value) { return std::string(toString(value)); }};
}

std::uint64_t parseWholeNumber(std::string_view text, std::uint64_t least, std::uint64_t most);

template <std::integral Number>
Syntax<Number> numberSyntax(Number least, Number most = std::numeric_limits<Number>::max()) {
  return {"N", [=](std::string_view text) { return static_cast<Number>(parseWholeNumber(text, least, most)); },
          [](Number value) { return std::to_string(value); }};
}

template <std::integral Number>
Syntax<Number> syntaxOf(Number /*type*/) {
  return numberSyntax<Number>(0);
}

template <class Value>
Syntax<Value> syntaxOf(std::optional<Value> const& /*type*/) {
  return syntaxOf(Value{});
}

template <class Value>
Syntax<Value> syntaxOf(std::vector<Value> const& /*type*/) {
  return syntaxOf(Value{});
}

/// "--name VALUE", a flag, or a positional argument if the name has no dashes.
struct Option {
  std::string name;
  std::string help;
  std::string placeholder;
  std::string defaultValue;
  std::function<void(std::string_view)> store;
  bool flag = false;
  bool repeated = false;
  bool required = false;
  bool given = false;

  /// Stores a value, from the command line or from anywhere else. Throws InvalidArgument, naming the option.
  void set(std::string_view text);
};

/// One subcommand, declared without the parser's header, which is slow to compile.
///
///   void declareSize(Command& command) {
///     command.name = "size";
///     auto& arguments = command.keep<Arguments>();
///     command.option("--tokens", arguments.tokens, "The length of a request");
///     command.run = [&arguments] { return runSize(arguments); };
///   }
class Command {
 public:
  std::string name;
  std::string help;
  std::string footer;  ///< Examples, shown below the options.

  /// Called once the options are stored. Returns the exit code. What it throws is printed as one line.
  std::function<int()> run;

  /// A new value that lives as long as the command, for options to be bound to.
  template <class Arguments>
  Arguments& keep() {
    auto arguments = std::make_shared<Arguments>();
    kept_.push_back(arguments);
    return *arguments;
  }

  /// `target` is a value, which is also the default; or an optional; or a vector, for an option that may be repeated.
  template <class Target, class Value>
  Option& option(std::string_view optionName, Target& target, std::string_view text, Syntax<Value> syntax) {
    auto& added =
        options_.emplace_back(Option{std::string(optionName), std::string(text), std::string(syntax.placeholder)});
    if constexpr (std::same_as<Target, Value>) added.defaultValue = syntax.show(target);
    if constexpr (std::same_as<Target, std::vector<Value>>) {
      added.repeated = true;
      added.store = [&target, parse = syntax.parse](std::string_view value) { target.push_back(parse(value)); };
    } else {
      added.store = [&target, parse = syntax.parse](std::string_view value) { target = parse(value); };
    }
    return added;
  }

  template <class Target>
  Option& option(std::string_view optionName, Target& target, std::string_view text) {
    return option(optionName, target, text, syntaxOf(target));
  }

  /// `target` is a bool or an optional one. "--name=false" turns it off.
  template <class Target>
  Option& flag(std::string_view optionName, Target& target, std::string_view text) {
    auto& added = option(optionName, target, text, syntaxOf(false));
    added.flag = true;
    return added;
  }

  std::deque<Option>& options() { return options_; }

  /// Null if there is no such option.
  Option* find(std::string_view optionName);
  bool given(std::string_view optionName);

 private:
  std::deque<Option> options_;
  std::vector<std::shared_ptr<void>> kept_;
};

using Declare = void (*)(Command&);

/// Parses `arguments`, which omit the program's name, and runs the subcommand that they choose. Returns its exit code,
/// or prints an error on stderr and returns 2 for bad input and 1 for any other failure.
int runCommandLine(std::vector<Declare> const& declarations, std::vector<std::string> const& arguments);

}  // namespace kvferry::tools
