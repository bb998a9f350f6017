# The target kvferry::kvferry, the header kvferry/kvferry.hpp, and `cmake --install`.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

get_property(modules GLOBAL PROPERTY KVFERRY_MODULES)
add_library(kvferry_all INTERFACE)
add_library(kvferry::kvferry ALIAS kvferry_all)
set_target_properties(kvferry_all PROPERTIES EXPORT_NAME kvferry)
target_link_libraries(kvferry_all INTERFACE ${modules})
target_include_directories(kvferry_all INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)

set(headers "")
set(linked "")
foreach(module ${modules})
  get_target_property(folder ${module} SOURCE_DIR)
  file(GLOB found CONFIGURE_DEPENDS ${folder}/include/kvferry/*.hpp)
  list(APPEND headers ${found})

  # A static library passes its private dependencies on to be linked. Users need not have those that are only headers.
  get_target_property(libraries ${module} INTERFACE_LINK_LIBRARIES)
  list(FILTER libraries EXCLUDE REGEX "LINK_ONLY:(Boost::headers|CLI11::|nlohmann_json::)")
  set_target_properties(${module} PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries}")
  list(APPEND linked ${libraries})
endforeach()

list(TRANSFORM headers REPLACE "^.*/include/(kvferry/[^/]+)$" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
list(SORT includes)
list(JOIN includes "" includes)
set(umbrella ${PROJECT_BINARY_DIR}/include/kvferry/kvferry.hpp)
file(CONFIGURE OUTPUT ${umbrella} CONTENT "#pragma once\n\n// All of kvferry's public headers.\n${includes}")

if(NOT KVFERRY_INSTALL)
  return()
endif()

install(TARGETS kvferry_all ${modules} EXPORT kvferry INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${headers} ${umbrella} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kvferry)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)

# The program keeps finding a UCX that lies outside the system's folders.
set_target_properties(kvferry_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS kvferry_cli)

set(KVFERRY_LINKS_YAML OFF)
if(linked MATCHES "yaml-cpp")
  set(KVFERRY_LINKS_YAML ON)
endif()
cmake_path(GET UCX_INCLUDE_DIR PARENT_PATH KVFERRY_UCX_ROOT)
configure_file(${CMAKE_CURRENT_LIST_DIR}/kvferryConfig.cmake.in kvferryConfig.cmake @ONLY)
write_basic_package_version_file(kvferryConfigVersion.cmake COMPATIBILITY SameMajorVersion)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/kvferry)
install(EXPORT kvferry NAMESPACE kvferry:: FILE kvferryTargets.cmake DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/kvferryConfig.cmake ${PROJECT_BINARY_DIR}/kvferryConfigVersion.cmake
              ${CMAKE_CURRENT_LIST_DIR}/FindUCX.cmake
        DESTINATION ${package})
