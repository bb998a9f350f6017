kvferry_test(manager kvferry_kvcache)
