kvferry_module(transceiver PUBLIC kvferry_kvcache kvferry_transport PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
