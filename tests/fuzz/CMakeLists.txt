# run.sh builds these targets for libFuzzer. Here they run once on each seed, which keeps them working.
kvferry_test(fuzz kvferry_transceiver)
target_include_directories(test_fuzz PRIVATE ${PROJECT_SOURCE_DIR}/transceiver/src)
