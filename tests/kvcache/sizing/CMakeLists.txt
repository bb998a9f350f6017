kvferry_test(sizing kvferry_kvcache)
target_include_directories(test_sizing PRIVATE ${PROJECT_SOURCE_DIR}/kvcache/src)
