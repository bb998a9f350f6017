kvferry_test(sim kvferry_transceiver)

# The simulator drives the state machines themselves.
target_include_directories(test_sim PRIVATE ${PROJECT_SOURCE_DIR}/transceiver/src)
