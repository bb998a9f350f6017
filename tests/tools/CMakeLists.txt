kvferry_test(tools kvferry_tools nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)
add_dependencies(test_tools kvferry_cli)
target_compile_definitions(test_tools PRIVATE KVFERRY_TEST_SOURCE="${PROJECT_SOURCE_DIR}")
