kvferry_test(plan kvferry_kvcache)

# To choose the CPU's instruction set, and to run the kernel's own code on the host.
target_include_directories(test_plan PRIVATE ${PROJECT_SOURCE_DIR}/kvcache/src)
