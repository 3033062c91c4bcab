function(fp8opt_add_benchmark name library)
  add_executable(${name} ${ARGN})
  fp8opt_configure(${name})
  target_link_libraries(${name} PRIVATE fp8opt_workload ${library} ${FP8OPT_DEPENDENCIES})
endfunction()

fp8opt_add_benchmark(cast_bench fp8opt cast_bench.cpp)
fp8opt_add_benchmark(checkpoint_bench fp8opt checkpoint_bench.cpp)
fp8opt_add_benchmark(gradient_bench fp8opt gradient_bench.cpp)

if(TARGET fp8opt::layers)
  fp8opt_add_benchmark(muon_bench fp8opt::layers muon_bench.cpp)
endif()

# As a user builds a rule, with none of the project's flags.
add_executable(rule_bench EXCLUDE_FROM_ALL rule_bench.cpp)
target_compile_features(rule_bench PRIVATE cxx_std_20)
target_include_directories(rule_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(rule_bench PRIVATE fp8opt_workload fp8opt::rule)

if(TARGET fp8opt::mpi)
  fp8opt_add_benchmark(many_tensors fp8opt::mpi many_tensors.cpp)
  fp8opt_add_benchmark(overlap_bench fp8opt::mpi overlap_bench.cpp)
endif()

if(TARGET torch)
  add_executable(torch_bench EXCLUDE_FROM_ALL torch_bench.cpp)
  fp8opt_configure_torch(torch_bench)
endif()

if(FP8OPT_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS gpu/*.cpp)
  fp8opt_add_benchmark(gpu_bench fp8opt ${sources})
  fp8opt_configure_cuda(gpu_bench)
  set_source_files_properties(gpu/main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 is slow to optimize
  target_link_libraries(gpu_bench PRIVATE CLI11::CLI11)
endif()
