# The sources under `folder`. Those in a cuda/ subfolder are built only with CUDA, and those in no_cuda/ only without,
# which keeps #ifdef out of the code.
function(kvferry_sources result folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cpp ${folder}/*.cu)
  if(KVFERRY_HAS_CUDA)
    list(FILTER sources EXCLUDE REGEX "(^|/)no_cuda/")
  else()
    list(FILTER sources EXCLUDE REGEX "(^|/)cuda/")
  endif()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# Makes the current folder the static library kvferry_<name>.
function(kvferry_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PUBLIC;PRIVATE")
  kvferry_sources(sources src)
  add_library(kvferry_${name} STATIC ${sources})
  set_property(GLOBAL APPEND PROPERTY KVFERRY_MODULES kvferry_${name})
  target_include_directories(kvferry_${name}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    PRIVATE src)
  target_compile_features(kvferry_${name} PUBLIC cxx_std_20)
  target_link_libraries(kvferry_${name} PUBLIC ${arg_PUBLIC} PRIVATE fmt::fmt ${arg_PRIVATE})
  if(KVFERRY_HAS_CUDA AND sources MATCHES "/cuda/")
    target_link_libraries(kvferry_${name} PRIVATE CUDA::cudart_static)
  endif()
endfunction()
