add_executable(checkpoint_bench checkpoint_bench.cpp)
fp8opt_configure(checkpoint_bench)
target_link_libraries(checkpoint_bench PRIVATE fp8opt ${FP8OPT_DEPENDENCIES})

if(TARGET fp8opt::mpi)
  add_executable(many_tensors many_tensors.cpp)
  fp8opt_configure(many_tensors)
  target_link_libraries(many_tensors PRIVATE fp8opt::mpi ${FP8OPT_DEPENDENCIES})
endif()
