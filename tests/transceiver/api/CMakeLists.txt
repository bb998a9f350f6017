kvferry_test(transceiver kvferry_transceiver)
target_include_directories(test_transceiver PRIVATE ${PROJECT_SOURCE_DIR}/transceiver/src ${PROJECT_SOURCE_DIR}/transport/src)
