# A program of its own, since it replaces operator new. ThreadSanitizer's runtime does not allow that.
if(NOT KVFERRY_SANITIZE MATCHES "thread")
  kvferry_test(out_of_memory kvferry_transceiver)
endif()
