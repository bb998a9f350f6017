# The operator's commands, as a library. The program is linked in benchmarks/, which adds two more.
kvferry_sources(sources src)
add_library(kvferry_tools STATIC ${sources})
target_include_directories(kvferry_tools PUBLIC src)
target_link_libraries(kvferry_tools PUBLIC kvferry_kvcache kvferry_transport kvferry_transceiver kvferry_server fmt::fmt
                      PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)

# Parsing a command line takes no time worth optimising, and CLI11 compiles much faster this way.
set_source_files_properties(src/cli/command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)
