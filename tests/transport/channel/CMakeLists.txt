kvferry_test(transport kvferry_transport UCX::ucp ${CMAKE_DL_LIBS})
target_include_directories(test_transport PRIVATE ${PROJECT_SOURCE_DIR}/transport/src)
