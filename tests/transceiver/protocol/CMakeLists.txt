kvferry_test(protocol kvferry_transceiver nlohmann_json::nlohmann_json)

# The mock peers speak the wire format themselves.
target_include_directories(test_protocol PRIVATE ${PROJECT_SOURCE_DIR}/transceiver/src)
