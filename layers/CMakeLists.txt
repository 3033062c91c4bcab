# fp8opt::layers, which is built if a BLAS with the C interface is found.
option(FP8OPT_LAYERS "Build fp8opt::layers if a BLAS is found" ON)
if(NOT FP8OPT_LAYERS)
  return()
endif()

find_package(BLAS)
find_path(CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas)
if(CMAKE_REQUIRE_FIND_PACKAGE_BLAS AND NOT CBLAS_INCLUDE_DIR)
  message(FATAL_ERROR "fp8opt: a BLAS is required, and its cblas.h was not found")
elseif(NOT BLAS_FOUND OR NOT CBLAS_INCLUDE_DIR)
  return()
endif()

# All but the CUDA backend, which the library and the tests each add in their own way.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(fp8opt_layers_core OBJECT ${sources} cuda/matmul_plan.cpp)
fp8opt_configure(fp8opt_layers_core)
target_include_directories(fp8opt_layers_core SYSTEM PRIVATE ${CBLAS_INCLUDE_DIR})
target_link_libraries(fp8opt_layers_core PRIVATE spdlog::spdlog OpenMP::OpenMP_CXX)

add_library(fp8opt_layers_backend OBJECT)
fp8opt_configure(fp8opt_layers_backend)
target_link_libraries(fp8opt_layers_backend PRIVATE spdlog::spdlog)
set(libraries BLAS::BLAS spdlog::spdlog OpenMP::OpenMP_CXX)
if(FP8OPT_CUDA)
  target_sources(fp8opt_layers_backend PRIVATE cuda/cublaslt.cpp cuda/cublaslt_backend.cpp
    cuda/cublaslt_products.cpp cuda/scale_kernels.cu)
  fp8opt_configure_cuda(fp8opt_layers_backend)
  # 32 MiB is what NVIDIA recommends from Hopper on.
  set(FP8OPT_CUBLASLT_WORKSPACE_BYTES 33554432 CACHE STRING "Device memory that each cuBLASLt handle gets")
  target_compile_definitions(fp8opt_layers_backend PRIVATE
    FP8OPT_CUBLASLT_WORKSPACE_BYTES=${FP8OPT_CUBLASLT_WORKSPACE_BYTES})
  list(APPEND libraries CUDA::cublasLt ${FP8OPT_CUDA_RUNTIME})
else()
  target_sources(fp8opt_layers_backend PRIVATE cuda/no_cuda.cpp)
endif()

fp8opt_add_library(layers OBJECTS fp8opt_layers_core fp8opt_layers_backend PRIVATE ${libraries})
