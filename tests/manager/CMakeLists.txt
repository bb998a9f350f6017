kvferry_test(manager kvferry_transceiver)

# Only the mover itself can be made to wait without a GPU.
target_include_directories(test_manager PRIVATE ${PROJECT_SOURCE_DIR}/kvcache/src)
