#include "commands.hpp"

int main(int argc, char** argv) {
  using namespace kvferry::tools;
  std::vector<Declare> commands;
  commands.push_back(declareBench);
  commands.push_back(declareReplay);
  commands.push_back(declareSize);
  commands.push_back(declarePlan);
  commands.push_back(declareServe);
  commands.push_back(declareStatus);
  commands.push_back(declareCertificate);
  commands.push_back(declareDoctor);
  return runCommandLine(commands, {argv + (argc > 0 ? 1 : 0), argv + argc});
}
