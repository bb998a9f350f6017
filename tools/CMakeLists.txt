# Everything but main() is a library, so that tests can link it.
kvferry_sources(sources src)
list(REMOVE_ITEM sources src/main.cpp)
add_library(kvferry_tools STATIC ${sources})
target_include_directories(kvferry_tools PUBLIC src)
target_link_libraries(kvferry_tools PUBLIC kvferry_kvcache kvferry_transport fmt::fmt
                      PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp UCX::ucp ${CMAKE_DL_LIBS})
foreach(module transceiver server)
  if(TARGET kvferry_${module})
    target_link_libraries(kvferry_tools PUBLIC kvferry_${module})
  endif()
endforeach()
if(KVFERRY_HAS_CUDA AND sources MATCHES "/cuda/")
  target_link_libraries(kvferry_tools PRIVATE CUDA::cudart_static)
endif()

# Parsing a command line takes no time worth optimising, and CLI11 compiles much faster this way.
set_source_files_properties(src/cli/command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(kvferry_cli src/main.cpp)
set_target_properties(kvferry_cli PROPERTIES OUTPUT_NAME kvferry)
target_link_libraries(kvferry_cli PRIVATE kvferry_tools)

add_subdirectory(microbench)
