#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <iostream>

#include "cli/command.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/version.hpp"

namespace kvferry::tools {
namespace {

constexpr int kFailure = 1;
constexpr int kBadInput = 2;

void addOption(CLI::App& app, Option& option) {
  CLI::Option* added = nullptr;
  if (option.flag) {
    added = app.add_flag_function(
        option.name, [&option](std::int64_t count) { option.set(count > 0 ? "true" : "false"); }, option.help);
  } else {
    auto const store = [&option](CLI::results_t const& values) {
      for (auto const& value : values) option.set(value);
      return true;
    };
    bool const showsDefault = !option.required && !option.defaultValue.empty();
    auto const help = showsDefault ? fmt::format("{} (default: {})", option.help, option.defaultValue) : option.help;
    added = app.add_option(option.name, store, help)->type_name(option.placeholder);
    // The last value wins, so that a script can append to a command line.
    added->multi_option_policy(option.repeated ? CLI::MultiOptionPolicy::TakeAll : CLI::MultiOptionPolicy::TakeLast);
    if (option.repeated && !option.name.starts_with('-')) added->expected(1, -1)->allow_extra_args();
  }
  added->required(option.required);
}

void addCommand(CLI::App& app, Command& command) {
  auto* added = app.add_subcommand(command.name, command.help)->footer(command.footer);
  for (auto& option : command.options()) addOption(*added, option);
}

int report(std::string message, int exitCode) {
  std::ranges::replace_if(message, [](unsigned char c) { return c < ' '; }, ' ');
  std::cerr << "kvferry: " + message + "\n";
  return exitCode;
}

int parseAndRun(std::deque<Command>& commands, std::vector<std::string> const& arguments) {
  CLI::App app("Moves an LLM request's KV cache from context nodes to generation nodes.", "kvferry");
  app.set_version_flag("--version", fmt::format("kvferry {}", version()));
  app.require_subcommand(0, 1);
  for (auto& command : commands) addCommand(app, command);

  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (CLI::Success const& request) {
    return app.exit(request);
  } catch (CLI::ParseError const& error) {
    auto const chosen = app.get_subcommands();
    auto const name = chosen.empty() ? "" : chosen.front()->get_name() + " ";
    return report(fmt::format("{} (see 'kvferry {}--help')", error.what(), name), kBadInput);
  }
  for (auto& command : commands) {
    if (app.got_subcommand(command.name)) return command.run();
  }
  std::cerr << app.help();
  return kBadInput;
}

}  // namespace

int runCommandLine(std::vector<Declare> const& declarations, std::vector<std::string> const& arguments) {
  try {
    std::deque<Command> commands;
    for (auto const declare : declarations) declare(commands.emplace_back());
    auto const exitCode = parseAndRun(commands, arguments);
    if (std::fflush(stdout) != 0) detail::failSystem("cannot write to standard output");
    return exitCode;
  } catch (Error const& error) {
    return report(error.what(), error.code() == ErrorCode::InvalidArgument ? kBadInput : kFailure);
  } catch (std::bad_alloc const&) {
    return report("out of memory", kFailure);
  } catch (std::exception const& error) {
    return report(error.what(), kFailure);
  }
}

}  // namespace kvferry::tools
