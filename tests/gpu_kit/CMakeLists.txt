# The GPU kit, on the emulation and, as far as it goes without a GPU, with nvcc.
if(FP8OPT_SANITIZE OR NOT TARGET fp8opt_cli OR NOT CMAKE_GENERATOR STREQUAL Ninja)
  return()
endif()
include(../emulation/emulation.cmake)
find_package(CLI11 REQUIRED)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

set(bench ${PROJECT_SOURCE_DIR}/tools/bench/gpu)
fp8opt_add_emulated_program(emulated_gpu_bench ${bench}/main.cpp ${bench}/cases.cpp ${bench}/workload.cpp
  no_kernel_times.cpp)
target_compile_options(emulated_gpu_bench PRIVATE -O0)
target_link_libraries(emulated_gpu_bench PRIVATE CLI11::CLI11)

set(kits Emulated)
if(FP8OPT_CUDA)
  list(APPEND kits Nvcc)
endif()
foreach(kit IN LISTS kits)
  add_test(NAME gpu_kit.${kit} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/kit_test.py ${kit})
  set_tests_properties(gpu_kit.${kit} PROPERTIES ENVIRONMENT FP8OPT_BUILD=${PROJECT_BINARY_DIR} COST 100)
endforeach()
