option(KVFERRY_PYTHON "Build the Python package, which can then be imported from <build>/python" OFF)
if(NOT KVFERRY_PYTHON AND NOT SKBUILD)
  return()
endif()

# The last component, and with it the stable ABI, is there only if the wheel's settings ask for it.
kvferry_require(Python python3-dev python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python package needs nanobind. Run: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

kvferry_sources(sources src)
nanobind_add_module(kvferry_python STABLE_ABI NB_DOMAIN kvferry NB_SUPPRESS_WARNINGS PROTECT_STACK ${sources})
target_link_libraries(kvferry_python PRIVATE kvferry_server fmt::fmt)

# Only the entry point is exported, so that nothing here, the static CUDA runtime above all, can stand in for another
# library's symbol.
target_link_options(kvferry_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

set(package ${CMAKE_CURRENT_BINARY_DIR}/kvferry)
set_target_properties(kvferry_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  # A build against libraries outside the loader's path, such as conda's, must still find them once installed.
  set_target_properties(kvferry_python kvferry_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS kvferry_python LIBRARY DESTINATION kvferry COMPONENT python)
  install(TARGETS kvferry_cli RUNTIME DESTINATION kvferry/bin COMPONENT python)
else()
  add_custom_target(kvferry_python_files
    COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/kvferry ${package}
    COMMAND ${CMAKE_COMMAND} -E create_symlink ../../bin ${package}/bin)
  add_dependencies(kvferry_python kvferry_python_files)

  # The stubs are committed, so that type checking needs no build.
  add_custom_target(kvferry_python_stubs
    COMMAND ${Python_EXECUTABLE} -m nanobind.stubgen -i ${CMAKE_CURRENT_BINARY_DIR} -m kvferry._core
            -o ${CMAKE_CURRENT_SOURCE_DIR}/kvferry/_core.pyi
    DEPENDS kvferry_python)
endif()
