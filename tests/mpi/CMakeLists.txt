kvferry_test(mpi kvferry_kvcache)
add_dependencies(test_mpi kvferry_cli)
