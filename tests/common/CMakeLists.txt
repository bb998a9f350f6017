kvferry_test(common kvferry_common)
