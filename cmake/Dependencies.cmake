# Third-party libraries. All come from the system; a missing one is reported with the package that provides it.

macro(kvferry_require name debian conda)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "kvferry needs ${name} ${ARGN}. Install ${debian} (Debian, Ubuntu) or ${conda} (conda-forge).")
  endif()
endmacro()

find_package(Threads REQUIRED)
kvferry_require(fmt libfmt-dev fmt)
kvferry_require(spdlog libspdlog-dev spdlog)
kvferry_require(nlohmann_json nlohmann-json3-dev nlohmann_json 3.11)
kvferry_require(Boost "libboost-url1.81-dev or libboost-url-dev" libboost-devel 1.81 CONFIG COMPONENTS url)
kvferry_require(OpenSSL libssl-dev openssl 3.0)
kvferry_require(UCX libucx-dev ucx 1.13)
kvferry_require(CLI11 libcli11-dev cli11)
kvferry_require(yaml-cpp libyaml-cpp-dev yaml-cpp)
if(NOT TARGET yaml-cpp::yaml-cpp)
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()

# Headers only, for its text encodings. Its CMake package differs from one distribution to the next.
find_path(KVFERRY_RAPIDJSON_DIR rapidjson/encodedstream.h)
if(NOT KVFERRY_RAPIDJSON_DIR)
  message(FATAL_ERROR "kvferry needs RapidJSON. Install rapidjson-dev (Debian, Ubuntu) or rapidjson (conda-forge).")
endif()

# Headers only. Its CMake package has changed its name between releases, and asks for a Boost that it does not need.
find_path(KVFERRY_MSGPACK_DIR msgpack.hpp)
if(NOT KVFERRY_MSGPACK_DIR)
  message(FATAL_ERROR "kvferry needs msgpack-cxx. Run scripts/packages.sh build (Debian, Ubuntu), or install msgpack-cxx "
                      "(conda-forge).")
endif()

# zlib's reader of zip archives, which has no CMake package.
find_path(KVFERRY_MINIZIP_DIR minizip/unzip.h)
find_library(KVFERRY_MINIZIP_LIBRARY minizip)
if(NOT KVFERRY_MINIZIP_DIR OR NOT KVFERRY_MINIZIP_LIBRARY)
  message(FATAL_ERROR "kvferry needs minizip. Install libminizip-dev (Debian, Ubuntu) or minizip (conda-forge).")
endif()

# Tells which RDMA ports are next to a GPU. It has no CMake package either.
find_path(KVFERRY_HWLOC_DIR hwloc.h)
find_library(KVFERRY_HWLOC_LIBRARY hwloc)
if(NOT KVFERRY_HWLOC_DIR OR NOT KVFERRY_HWLOC_LIBRARY)
  message(FATAL_ERROR "kvferry needs hwloc 2.1 or later. Install libhwloc-dev (Debian, Ubuntu) or libhwloc "
                      "(conda-forge).")
endif()

# Portable vector code.
find_path(KVFERRY_HWY_DIR hwy/highway.h)
find_library(KVFERRY_HWY_LIBRARY hwy)
if(NOT KVFERRY_HWY_DIR OR NOT KVFERRY_HWY_LIBRARY)
  message(FATAL_ERROR "kvferry needs Highway 1.0 or later. Install libhwy-dev (Debian, Ubuntu) or libhwy (conda-forge).")
endif()

# The protocol of Redis and Valkey, for the server's directory. Before 1.0 it has no CMake package.
find_path(KVFERRY_HIREDIS_DIR hiredis/hiredis.h)
find_library(KVFERRY_HIREDIS_LIBRARY hiredis)
if(NOT KVFERRY_HIREDIS_DIR OR NOT KVFERRY_HIREDIS_LIBRARY)
  message(FATAL_ERROR "kvferry needs hiredis 0.14 or later. Install libhiredis-dev (Debian, Ubuntu) or libhiredis "
                      "(conda-forge).")
endif()

# The server's metrics. Only the core library is used, and the CMake package would ask for civetweb and curl as well.
find_path(KVFERRY_PROMETHEUS_DIR prometheus/text_serializer.h)
find_library(KVFERRY_PROMETHEUS_LIBRARY prometheus-cpp-core)
if(NOT KVFERRY_PROMETHEUS_DIR OR NOT KVFERRY_PROMETHEUS_LIBRARY)
  message(FATAL_ERROR "kvferry needs prometheus-cpp 1.0 or later. Install prometheus-cpp-dev (Debian, Ubuntu) or "
                      "prometheus-cpp (conda-forge).")
endif()
