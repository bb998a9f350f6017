#include <gtest/gtest.h>
#include <unistd.h>

#include <string_view>

#include "transport/channel/node.hpp"

/// With "--node", this program is the other process of a test, and its standard input is the socket.
int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "--node") {
    kvferry::test::runNode(STDIN_FILENO, {argv + 2, argv + argc});
    return 0;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
