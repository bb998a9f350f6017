kvferry_module(common PUBLIC Threads::Threads PRIVATE spdlog::spdlog OpenSSL::Crypto)
set_source_files_properties(src/version.cpp PROPERTIES COMPILE_DEFINITIONS KVFERRY_VERSION="${PROJECT_VERSION}")
target_include_directories(kvferry_common SYSTEM PRIVATE ${KVFERRY_RAPIDJSON_DIR})
