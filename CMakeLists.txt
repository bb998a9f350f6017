cmake_minimum_required(VERSION 3.25)
project(kvferry VERSION 0.2.0 LANGUAGES C CXX
        DESCRIPTION "Moves an LLM request's KV cache from context nodes to generation nodes")

set(KVFERRY_CUDA AUTO CACHE STRING "Build the CUDA and NCCL code: ON, OFF, or AUTO for where nvcc is found")
set(KVFERRY_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")
option(KVFERRY_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
include(CMakeDependentOption)
cmake_dependent_option(KVFERRY_INSTALL "Install the C++ package" ${PROJECT_IS_TOP_LEVEL} "NOT SKBUILD" OFF)
option(KVFERRY_WERROR "Treat compiler warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Toolchain)
include(Dependencies)
include(Modules)

# Each folder depends only on those before it.
foreach(folder common bufferpool kvcache transport transceiver server tools benchmarks python)
  add_subdirectory(${folder})
endforeach()
include(Install)

if(KVFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
