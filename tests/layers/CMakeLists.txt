# The same tests run on BLAS, on the emulated GPU with a stand-in for cuBLASLt, and on a real GPU.
if(NOT TARGET fp8opt::layers)
  return()
endif()
find_package(BLAS REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS support/*.cpp)
add_library(layers_test_support STATIC ${sources})
fp8opt_configure(layers_test_support)
target_link_libraries(layers_test_support PUBLIC fp8opt_test_support)

fp8opt_add_tests(layers_tests . layers_test_support fp8opt::layers)

if(TARGET fp8opt::mpi)
  fp8opt_add_mpi_tests(layers_mpi_tests RANKS 2 4 SOURCES mpi/parallel_test.cpp)
  target_link_libraries(layers_mpi_tests PRIVATE layers_test_support fp8opt::layers)
endif()

include(../emulation/emulation.cmake)
set(cuda_sources cublaslt.cpp cublaslt_backend.cpp cublaslt_products.cpp scale_kernels.cu)
list(TRANSFORM cuda_sources PREPEND ${PROJECT_SOURCE_DIR}/layers/cuda/)
add_executable(layers_emulated_tests $<TARGET_OBJECTS:fp8opt_layers_core>)
fp8opt_configure(layers_emulated_tests)
fp8opt_add_emulated_sources(layers_emulated_tests ../cuda/main.cpp stand_in/cublaslt.cpp
  stand_in/device_test.cpp stand_in/missing_kernel_test.cpp ${cuda_sources})
target_include_directories(layers_emulated_tests BEFORE PRIVATE stand_in)
# Each emulated call takes time in proportion to the device memory in use.
target_compile_definitions(layers_emulated_tests PRIVATE FP8OPT_CUBLASLT_WORKSPACE_BYTES=256)
target_compile_options(layers_emulated_tests PRIVATE -Og)
target_link_libraries(layers_emulated_tests PRIVATE layers_tests_objects layers_test_support fp8opt_emulated
  BLAS::BLAS)

# Hopper has the blockwise products, and Blackwell the MXFP8 and FP4 ones.
add_test(NAME emulated.layers.on_hopper COMMAND layers_emulated_tests)
add_test(NAME emulated.layers.on_blackwell COMMAND layers_emulated_tests --gtest_filter=*/mxfp8:*/nvfp4)
set_tests_properties(emulated.layers.on_blackwell PROPERTIES ENVIRONMENT FP8OPT_EMULATED_ARCH=100)

if(FP8OPT_CUDA)
  add_executable(layers_gpu_tests ../cuda/main.cpp)
  fp8opt_configure(layers_gpu_tests)
  fp8opt_configure_cuda(layers_gpu_tests)
  target_compile_options(layers_gpu_tests PRIVATE -Og)
  target_link_libraries(layers_gpu_tests PRIVATE layers_tests_objects layers_test_support fp8opt::layers)
  add_test(NAME layers_gpu_tests COMMAND layers_gpu_tests)
  set_tests_properties(layers_gpu_tests PROPERTIES SKIP_RETURN_CODE 77)
endif()
