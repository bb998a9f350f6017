kvferry_require(GTest "libgtest-dev and libgmock-dev" "gtest and gmock" CONFIG)
include(GoogleTest)

# Tests spend their time in the library, so they are compiled for a short build.
add_compile_options($<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:Release>>:-Og>)

# Makes the current folder the GoogleTest program test_<name>, linked with the given libraries.
function(kvferry_test name)
  kvferry_sources(sources .)
  add_executable(test_${name} ${sources})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE ${ARGN} test_support GTest::gtest_main)
  if(KVFERRY_HAS_CUDA AND sources MATCHES "cuda/")
    target_link_libraries(test_${name} PRIVATE CUDA::cudart_static)
  endif()
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_PREFIX ${name}. NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300 LABELS ${name})
endfunction()

# The folders mirror the product's. One with several programs has a subfolder for each.
file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt kvcache/*/CMakeLists.txt transport/*/CMakeLists.txt
     transceiver/*/CMakeLists.txt)
foreach(folder ${folders})
  get_filename_component(folder ${folder} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
