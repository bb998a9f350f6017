kvferry_module(server PUBLIC kvferry_transceiver PRIVATE Boost::headers OpenSSL::Crypto nlohmann_json::nlohmann_json)
