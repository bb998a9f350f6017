kvferry_module(kvcache PUBLIC kvferry_bufferpool PRIVATE nlohmann_json::nlohmann_json ${KVFERRY_MINIZIP_LIBRARY})
target_include_directories(kvferry_kvcache SYSTEM PRIVATE ${KVFERRY_MINIZIP_DIR})
