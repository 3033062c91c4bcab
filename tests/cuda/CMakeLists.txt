# The suites that run on any backend, and this folder's own tests, on the emulation and on a real GPU.
include(../emulation/emulation.cmake)

set(suites fp8opt_test_support)
foreach(suite tensor optimizer runtime runtime_resume)
  if(TARGET ${suite}_tests_objects)
    list(APPEND suites ${suite}_tests_objects)
  endif()
endforeach()
file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu)
list(APPEND sources ${PROJECT_SOURCE_DIR}/tools/bench/workload.cpp)
file(GLOB emulation_only CONFIGURE_DEPENDS emulated/*.cpp emulated/*.cu)

fp8opt_add_emulated_program(emulated_tests ${sources} ${emulation_only})
target_compile_options(emulated_tests PRIVATE -Og)
target_link_libraries(emulated_tests PRIVATE ${suites})

# An H100 converts FP8 in hardware, and an A100 in software. The long runs differ from the short ones in no
# instruction, so they stay out of the second round, and out of the slow sanitized build.
set(short_tests --gtest_filter=-Precision.*:*Fidelity*)
if(FP8OPT_SANITIZE)
  set(filter ${short_tests})
endif()
set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME emulated_sm_90.${shard} COMMAND emulated_tests --gtest_brief=1 ${filter})
  set_tests_properties(emulated_sm_90.${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()
if(FP8OPT_SANITIZE)
  return()
endif()
add_test(NAME emulated_sm_80 COMMAND emulated_tests --gtest_brief=1 ${short_tests})
set_tests_properties(emulated_sm_80 PROPERTIES ENVIRONMENT FP8OPT_EMULATED_ARCH=80)

fp8opt_add_emulated_program(emulated_cuda_loop ${PROJECT_SOURCE_DIR}/examples/cuda_loop/main.cu)
add_test(NAME emulated_cuda_loop COMMAND emulated_cuda_loop)
set_tests_properties(emulated_cuda_loop PROPERTIES
  PASS_REGULAR_EXPRESSION "step   1  loss 1[.][^\n]*skipped.*step 100  loss 0[.]00")

if(NOT FP8OPT_CUDA)
  return()
endif()
fp8opt_add_tests(conversion_model_tests toolkit)
target_link_libraries(conversion_model_tests_objects PRIVATE CUDA::toolkit)

add_test(NAME check_ptx_finds_faults
  COMMAND ${PROJECT_SOURCE_DIR}/tools/dev/check_ptx.py --arch=90 ${CMAKE_CURRENT_SOURCE_DIR}/toolkit/faulty_kernel.cu)
set_tests_properties(check_ptx_finds_faults PROPERTIES ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${CUDAToolkit_BIN_DIR}
  PASS_REGULAR_EXPRESSION "flushes to zero.*approximate.*contractible.*local memory")

# As a user builds a rule: none of the project's flags, and the worst of nvcc's.
add_library(user_rules OBJECT user_rules.cu)
target_include_directories(user_rules PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(user_rules PRIVATE fp8opt::rule)
target_compile_options(user_rules PRIVATE --use_fast_math $<$<BOOL:${FP8OPT_WERROR}>:--Werror=all-warnings>)

list(FILTER sources EXCLUDE REGEX "user_rules[.]cu$")
add_executable(gpu_tests ${sources})
fp8opt_configure(gpu_tests)
fp8opt_configure_cuda(gpu_tests)
target_compile_options(gpu_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
target_link_libraries(gpu_tests PRIVATE ${suites} user_rules fp8opt)
add_test(NAME gpu_tests COMMAND gpu_tests)
set_tests_properties(gpu_tests PROPERTIES SKIP_RETURN_CODE 77)
