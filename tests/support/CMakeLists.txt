kvferry_sources(sources .)
add_library(test_support STATIC ${sources})
target_include_directories(test_support PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC kvferry_common fmt::fmt nlohmann_json::nlohmann_json GTest::gtest)
