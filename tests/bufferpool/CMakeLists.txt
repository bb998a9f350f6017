kvferry_test(bufferpool kvferry_bufferpool)
# Damaged manifests and made-up cgroups are built with the folder's private headers.
target_include_directories(test_bufferpool PRIVATE ${PROJECT_SOURCE_DIR}/bufferpool/src)
