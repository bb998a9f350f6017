kvferry_test(manager kvferry_transceiver)

# To make the mover wait without a GPU, and to give a cache a hash that collides.
target_include_directories(test_manager PRIVATE ${PROJECT_SOURCE_DIR}/kvcache/src)
