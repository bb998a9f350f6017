# Everything but main() is a library, so that tests can link it.
kvferry_sources(sources src)
list(REMOVE_ITEM sources src/main.cpp)
add_library(kvferry_benchmarks STATIC ${sources})
target_include_directories(kvferry_benchmarks PUBLIC src)
target_link_libraries(kvferry_benchmarks PUBLIC kvferry_tools nlohmann_json::nlohmann_json
                      PRIVATE Boost::headers UCX::ucp ${CMAKE_DL_LIBS})
if(KVFERRY_HAS_CUDA)
  target_link_libraries(kvferry_benchmarks PRIVATE CUDA::cudart_static)
endif()

add_executable(kvferry_cli src/main.cpp)
set_target_properties(kvferry_cli PROPERTIES OUTPUT_NAME kvferry)
target_link_libraries(kvferry_cli PRIVATE kvferry_benchmarks)

# Not installed.
kvferry_sources(sources microbench)
add_executable(kvferry_microbench ${sources})
set_target_properties(kvferry_microbench PROPERTIES OUTPUT_NAME kvferry-microbench)
target_link_libraries(kvferry_microbench PRIVATE kvferry_transceiver CLI11::CLI11 fmt::fmt)
set_source_files_properties(microbench/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
