kvferry_test(sim kvferry_transceiver)

# The simulator drives the state machines themselves.
target_include_directories(test_sim PRIVATE ${PROJECT_SOURCE_DIR}/transceiver/src)

# Unlike other tests, it spends much of its time in its own code.
target_compile_options(test_sim PRIVATE $<$<CONFIG:Release>:-O2>)
