# Runs each target once on each of its seeds, which keeps them working in every build.
kvferry_test(fuzz kvferry_transceiver)
set(private_sources ${PROJECT_SOURCE_DIR}/kvcache/src ${PROJECT_SOURCE_DIR}/transceiver/src ${PROJECT_SOURCE_DIR}/transport/src)
target_include_directories(test_fuzz PRIVATE ${private_sources})

if(KVFERRY_SANITIZE MATCHES "fuzzer")
  add_executable(fuzzer libfuzzer.cc chunk_target.cpp framing_target.cpp machine_target.cpp targets.cpp)
  target_include_directories(fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/tests ${private_sources})
  target_link_libraries(fuzzer PRIVATE kvferry_transceiver fmt::fmt)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
