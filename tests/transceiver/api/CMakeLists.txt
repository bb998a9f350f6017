kvferry_test(transceiver kvferry_transceiver)
target_include_directories(test_transceiver PRIVATE ${PROJECT_SOURCE_DIR}/transceiver/src ${PROJECT_SOURCE_DIR}/transport/src)

# To run the GPU's pipeline without one.
target_sources(test_transceiver PRIVATE ../../kvcache/plan/emulated_gpu.cpp)
set_source_files_properties(../../kvcache/plan/emulated_gpu.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(test_transceiver PRIVATE ${PROJECT_SOURCE_DIR}/kvcache/src)
