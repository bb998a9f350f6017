kvferry_module(kvcache PUBLIC kvferry_bufferpool
                       PRIVATE nlohmann_json::nlohmann_json ${KVFERRY_MINIZIP_LIBRARY} ${KVFERRY_HWY_LIBRARY})
target_include_directories(kvferry_kvcache SYSTEM PRIVATE ${KVFERRY_MINIZIP_DIR} ${KVFERRY_HWY_DIR})

# Highway includes this file again for each instruction set. Its loops need the vectoriser, in any build.
set_source_files_properties(src/codec/cpu_tiles.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O3)
