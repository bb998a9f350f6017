kvferry_test(sizing kvferry_tools nlohmann_json::nlohmann_json)
