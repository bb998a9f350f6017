kvferry_module(bufferpool PUBLIC kvferry_common PRIVATE nlohmann_json::nlohmann_json)
