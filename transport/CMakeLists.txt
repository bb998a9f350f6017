kvferry_module(transport PUBLIC kvferry_bufferpool
               PRIVATE Boost::headers OpenSSL::SSL UCX::ucp nlohmann_json::nlohmann_json ${KVFERRY_HWLOC_LIBRARY}
                       ${CMAKE_DL_LIBS})
target_include_directories(kvferry_transport SYSTEM PRIVATE ${KVFERRY_HWLOC_DIR})
