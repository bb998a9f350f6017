kvferry_test(transport kvferry_transport UCX::ucp ${CMAKE_DL_LIBS})
target_include_directories(test_transport PRIVATE ${PROJECT_SOURCE_DIR}/transport/src)
target_compile_definitions(test_transport PRIVATE KVFERRY_TEST_TOPOLOGIES="${CMAKE_CURRENT_SOURCE_DIR}/topologies")
