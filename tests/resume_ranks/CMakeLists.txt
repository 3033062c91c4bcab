if(NOT TARGET fp8opt_commands)
  return()
endif()
fp8opt_add_test_objects(resume_ranks_objects resharding_test.cpp)

if(TARGET fp8opt::mpi)
  fp8opt_add_mpi_tests(resume_ranks_tests RANKS 4 SOURCES ../comm/support/ranks_on_mpi.cpp)
  target_link_libraries(resume_ranks_tests PRIVATE resume_ranks_objects rank_model_objects fp8opt_commands)
endif()

# The commands come as objects, because their library would bring the real backend into an emulated program.
foreach(program emulated_ranks_tests ranks_gpu_tests nccl_tests)
  if(TARGET ${program})
    target_link_libraries(${program} PRIVATE resume_ranks_objects fp8opt_workload $<TARGET_OBJECTS:fp8opt_commands>)
  endif()
endforeach()
fp8opt_add_thread_ranks_test(emulated_ranks_tests 4 --gtest_filter=ManyRanks.*)
