kvferry_module(server PUBLIC kvferry_transceiver PRIVATE Boost::headers Boost::url OpenSSL::SSL nlohmann_json::nlohmann_json)
