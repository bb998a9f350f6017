# One file for each benchmark. Not installed.
kvferry_sources(sources .)
add_executable(kvferry_microbench ${sources})
set_target_properties(kvferry_microbench PROPERTIES OUTPUT_NAME kvferry-microbench)
target_include_directories(kvferry_microbench PRIVATE .)
target_link_libraries(kvferry_microbench PRIVATE kvferry_kvcache fmt::fmt)
if(KVFERRY_HAS_CUDA AND sources MATCHES "cuda/")
  target_link_libraries(kvferry_microbench PRIVATE CUDA::cudart_static)
endif()
