kvferry_test(plan kvferry_kvcache ${KVFERRY_HWY_LIBRARY})

# To choose the CPU's instruction set, and to run the kernel's own code on the host.
target_include_directories(test_plan PRIVATE ${PROJECT_SOURCE_DIR}/kvcache/src)
target_include_directories(test_plan SYSTEM PRIVATE ${KVFERRY_HWY_DIR})

function(plan_command_test name expected)
  add_test(NAME plan.Command.${name} COMMAND kvferry_cli plan --model layers=4,kv_heads=2,head_size=128 ${ARGN})
  set_tests_properties(plan.Command.${name} PROPERTIES PASS_REGULAR_EXPRESSION ${expected} LABELS plan TIMEOUT 60)
endfunction()

plan_command_test(ShowsEachPairOfRanks "Context 1 +- +8 MiB +- +8 MiB" --context tp=2 --generation tp=2,pp=2)
plan_command_test(NamesUnreadRanks "Context rank 3 is not read" --context tp=4)
plan_command_test(PrintsJson "\"context_rank\": 2,[^}]*\"generation_rank\": 0,[^}]*\"bytes\": 32768," --context tp=4
                  --tokens 16 --json)
plan_command_test(RefusesWithBothTopologies "context tp=3 to generation tp=2" --context tp=3 --generation tp=2)
