if(NOT TARGET torch)
  return()
endif()

function(fp8opt_add_torch_tests name)
  add_executable(${name} ${ARGN})
  fp8opt_configure_torch(${name})
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

fp8opt_add_torch_tests(torch_tests torch_test.cpp muon_test.cpp stream_test.cpp taken_gradients_test.cpp
  written_weights_test.cpp ../comm/threads/thread_communicator.cpp)

if(FP8OPT_CUDA AND TARGET torch_cuda)
  fp8opt_add_torch_tests(torch_gpu_tests cuda_test.cpp)
  set_tests_properties(torch_gpu_tests PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
endif()
