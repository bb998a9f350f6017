kvferry_test(ops kvferry_tools nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)
add_dependencies(test_ops kvferry_cli)
target_compile_definitions(test_ops PRIVATE KVFERRY_TEST_SOURCE="${PROJECT_SOURCE_DIR}")
