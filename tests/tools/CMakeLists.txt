kvferry_test(tools kvferry_tools nlohmann_json::nlohmann_json)
add_dependencies(test_tools kvferry_cli)
