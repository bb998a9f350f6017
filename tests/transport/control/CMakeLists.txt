kvferry_test(control kvferry_transport ${CMAKE_DL_LIBS})
