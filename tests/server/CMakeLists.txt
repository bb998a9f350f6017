kvferry_test(server kvferry_server Boost::url nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp OpenSSL::SSL)
add_dependencies(test_server kvferry_cli)
target_compile_definitions(test_server PRIVATE KVFERRY_TEST_DOCS="${PROJECT_SOURCE_DIR}/docs"
                           KVFERRY_TEST_SOURCE="${PROJECT_SOURCE_DIR}"
                           KVFERRY_TEST_CONFIGS="${CMAKE_CURRENT_SOURCE_DIR}/configs-0.1.0")

# To test private classes, and to give the bodies' copier a GPU that fails.
target_sources(test_server PRIVATE ../kvcache/plan/emulated_gpu.cpp)
set_source_files_properties(../kvcache/plan/emulated_gpu.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(test_server PRIVATE ${PROJECT_SOURCE_DIR}/server/src ${PROJECT_SOURCE_DIR}/kvcache/src)
