kvferry_test(server kvferry_server nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)
add_dependencies(test_server kvferry_cli)
target_compile_definitions(test_server PRIVATE KVFERRY_TEST_DOCS="${PROJECT_SOURCE_DIR}/docs")
