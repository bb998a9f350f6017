kvferry_module(transport PUBLIC kvferry_bufferpool
               PRIVATE Boost::headers OpenSSL::SSL UCX::ucp nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
