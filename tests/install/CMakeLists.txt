add_test(NAME install.DocsQuoteTestedCode
         COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/snippets.cmake)
set_tests_properties(install.DocsQuoteTestedCode PROPERTIES LABELS install)

# Sanitized libraries link only into sanitized programs.
if(KVFERRY_INSTALL AND NOT KVFERRY_SANITIZE AND TARGET kvferry_transceiver)
  add_test(NAME install.SchedulerExampleRunsAgainstThePackage
           COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
                   -DWORK=${CMAKE_CURRENT_BINARY_DIR}/work -DGENERATOR=${CMAKE_GENERATOR}
                   -DCOMPILER=${CMAKE_CXX_COMPILER} "-DPREFIXES=${CMAKE_PREFIX_PATH}"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/example.cmake)
  set_tests_properties(install.SchedulerExampleRunsAgainstThePackage PROPERTIES LABELS install TIMEOUT 300)
endif()
