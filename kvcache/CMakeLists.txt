kvferry_module(kvcache PUBLIC kvferry_bufferpool PRIVATE nlohmann_json::nlohmann_json)
