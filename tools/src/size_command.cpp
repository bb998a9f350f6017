#include "cli/model_options.hpp"
#include "cli/table.hpp"
#include "commands.hpp"
#include "kvferry/sizing.hpp"

namespace kvferry::tools {
namespace {

struct Arguments {
  ModelOptions model;
  Topology topology;
  Tokens tokens = 32768;
};

int runSize(Arguments const& arguments) {
  auto const spec = arguments.model.spec();
  auto const whole = sizeOf(spec);
  auto const rank = sizeOf(spec, arguments.topology);
  Table table("lr");
  table.add({"Bytes", "Whole model", "Rank 0"});
  table.add({"A token", withCommas(whole.bytesPerToken), withCommas(rank.bytesPerToken)});
  table.add({"A request", withCommas(whole.bytesFor(arguments.tokens)), withCommas(rank.bytesFor(arguments.tokens))});
  table.print();
  return 0;
}

}  // namespace

void declareSize(Command& command) {
  command.name = "size";
  command.help = "Show how much memory a model's KV cache takes";
  auto& arguments = command.keep<Arguments>();
  arguments.model.declare(command);
  command.option("--parallel", arguments.topology, "How the model is divided over ranks");
  command.option("--tokens", arguments.tokens, "The length of a request");
  command.run = [&arguments] { return runSize(arguments); };
}

}  // namespace kvferry::tools
