kvferry_module(server PUBLIC kvferry_transceiver PRIVATE Boost::headers Boost::url OpenSSL::SSL nlohmann_json::nlohmann_json
                      ${KVFERRY_HIREDIS_LIBRARY} ${KVFERRY_PROMETHEUS_LIBRARY})
target_include_directories(kvferry_server SYSTEM PRIVATE ${KVFERRY_HIREDIS_DIR} ${KVFERRY_PROMETHEUS_DIR})
