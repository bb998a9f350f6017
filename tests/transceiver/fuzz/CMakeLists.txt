# Runs each target once on each of its seeds, which keeps them working in every build.
kvferry_test(fuzz kvferry_transceiver)
target_include_directories(test_fuzz PRIVATE ${PROJECT_SOURCE_DIR}/transceiver/src)

if(KVFERRY_SANITIZE MATCHES "fuzzer")
  add_executable(fuzzer libfuzzer.cc machine_target.cpp targets.cpp)
  target_include_directories(fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/transceiver/src)
  target_link_libraries(fuzzer PRIVATE kvferry_transceiver fmt::fmt)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
