# Finds UCX's UCP API and defines UCX::ucp. Set UCX_ROOT to choose an installation.

find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
find_library(UCX_UCP_LIBRARY ucp)
find_library(UCX_UCT_LIBRARY uct)
find_library(UCX_UCS_LIBRARY ucs)

if(UCX_INCLUDE_DIR)
  file(STRINGS ${UCX_INCLUDE_DIR}/ucp/api/ucp_version.h lines REGEX "#define UCP_API_(MAJOR|MINOR) +[0-9]+")
  string(REGEX MATCHALL "[0-9]+" UCX_VERSION "${lines}")
  list(JOIN UCX_VERSION "." UCX_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(UCX VERSION_VAR UCX_VERSION
  REQUIRED_VARS UCX_UCP_LIBRARY UCX_UCT_LIBRARY UCX_UCS_LIBRARY UCX_INCLUDE_DIR)

if(UCX_FOUND AND NOT TARGET UCX::ucp)
  add_library(UCX::ucp UNKNOWN IMPORTED)
  set_target_properties(UCX::ucp PROPERTIES
    IMPORTED_LOCATION ${UCX_UCP_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${UCX_INCLUDE_DIR}
    INTERFACE_LINK_LIBRARIES "${UCX_UCT_LIBRARY};${UCX_UCS_LIBRARY}")
endif()
