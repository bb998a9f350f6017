kvferry_test(sizing kvferry_kvcache)
