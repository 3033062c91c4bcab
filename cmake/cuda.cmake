# The CUDA backend, or the twins that report it absent.
include(CheckLanguage)

# Sanitizers cannot see into kernels, but they do check the emulation of the same sources.
if(NOT DEFINED FP8OPT_CUDA AND NOT FP8OPT_SANITIZE)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER AND NOT DEFINED FP8OPT_CUDA)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.8)
    set(nvcc_found ON)
  else()
    message(WARNING "fp8opt: the CUDA backend is left out, as it needs nvcc 12.8 or later")
  endif()
endif()
option(FP8OPT_CUDA "Build the CUDA backend" ${nvcc_found})

set(FP8OPT_CUDA_SOURCES ${FP8OPT_SOURCES})
list(FILTER FP8OPT_CUDA_SOURCES INCLUDE REGEX "/cuda/")
list(TRANSFORM FP8OPT_CUDA_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
set(FP8OPT_CUDA_TWIN ${PROJECT_SOURCE_DIR}/optimizer/cuda/no_cuda.cpp)
list(REMOVE_ITEM FP8OPT_CUDA_SOURCES ${FP8OPT_CUDA_TWIN})

add_library(fp8opt_backend OBJECT)
fp8opt_configure(fp8opt_backend)
target_link_libraries(fp8opt_backend PRIVATE ${FP8OPT_DEPENDENCIES})

if(NOT FP8OPT_CUDA)
  target_sources(fp8opt_backend PRIVATE ${FP8OPT_CUDA_TWIN})
  return()
endif()

# A release has machine code for every supported generation, and PTX of the newest for those to come. A build
# with tests is a developer's, and takes only this machine's GPU, or sm_90 without one.
function(fp8opt_choose_architectures)
  set(architectures 80-real 89-real 90-real 100-real 120)
  if(FP8OPT_BUILD_TESTS)
    execute_process(COMMAND nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE capability ERROR_QUIET)
    set(architectures 90)
    if(capability MATCHES "^([0-9]+)[.]([0-9])")
      set(architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    endif()
  endif()
  # A parent project that has not chosen, and enables CUDA later, finds these in place of nvcc's default.
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "GPU architectures")
endfunction()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  fp8opt_choose_architectures()
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
message(STATUS "fp8opt: CUDA architectures ${CMAKE_CUDA_ARCHITECTURES}")

# The GPU kit and tools/dev/check_ptx.py compile with the same file. It sets C++20, which CMake knows for nvcc
# only from 3.25.2 on.
file(STRINGS cmake/nvcc_options.txt FP8OPT_NVCC_FLAGS)
separate_arguments(FP8OPT_NVCC_FLAGS)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cmake/nvcc_options.txt)

# What fp8opt_configure does, for a target with CUDA sources. The runtime is linked statically, so that
# programs start on a machine without CUDA.
function(fp8opt_configure_cuda target)
  set_target_properties(${target} PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
    CUDA_RUNTIME_LIBRARY None
    CUDA_VISIBILITY_PRESET hidden)
  set(flags ${FP8OPT_NVCC_FLAGS}
    -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-fno-fast-math,-ffp-contract=off)
  if(FP8OPT_WERROR)
    list(APPEND flags --Werror=all-warnings)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()

target_sources(fp8opt_backend PRIVATE ${FP8OPT_CUDA_SOURCES})
fp8opt_configure_cuda(fp8opt_backend)
set(FP8OPT_CUDA_RUNTIME CUDA::cudart_static)
