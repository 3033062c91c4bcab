cmake_minimum_required(VERSION 3.22)

file(STRINGS include/fp8opt/version.h version_parts REGEX "^#define FP8OPT_VERSION_[A-Z]+ [0-9]+$")
list(TRANSFORM version_parts REPLACE ".* " "")
list(JOIN version_parts . version)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/fp8opt/version.h)
project(fp8opt VERSION ${version} DESCRIPTION "A fused optimizer for FP8 training" LANGUAGES C CXX)

option(FP8OPT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FP8OPT_BUILD_TOOLS "Build the fp8opt command" ${PROJECT_IS_TOP_LEVEL})
option(FP8OPT_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(FP8OPT_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
option(FP8OPT_PYTHON "Add the Python extension, which pip builds" OFF)
option(FP8OPT_WERROR "Treat warnings as errors" OFF)
set(FP8OPT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  find_program(CCACHE ccache)
  if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    # With relative paths, the build folders share their objects.
    set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_DEPEND=1 ${CCACHE})
  endif()
endif()

include(cmake/targets.cmake)
include(cmake/libraries.cmake)

include(cmake/dependencies.cmake)

set(patterns base tensor comm checkpoint optimizer runtime)
list(TRANSFORM patterns REPLACE ".+" "\\0/*.cpp;\\0/*.cu")
file(GLOB_RECURSE FP8OPT_SOURCES CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})

# Everything but the transports and the CUDA backend, which the library and the tests each add in their own way.
set(sources ${FP8OPT_SOURCES})
list(FILTER sources EXCLUDE REGEX "/(cuda|mpi|nccl)/")
add_library(fp8opt_core OBJECT ${sources})
# Highway's kernels include themselves, once for each instruction set.
list(FILTER sources INCLUDE REGEX "/cpu/")
set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
fp8opt_configure(fp8opt_core)
target_include_directories(fp8opt_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${UTFCPP_INCLUDE_DIR})
target_compile_definitions(fp8opt_core PRIVATE XXH_INLINE_ALL)
if(FP8OPT_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL Debug)
  target_compile_definitions(fp8opt_core PRIVATE XXH_NO_INLINE_HINTS)  # GCC cannot follow them at -Og
endif()
set(FP8OPT_DEPENDENCIES hwy::hwy nlohmann_json::nlohmann_json spdlog::spdlog OpenMP::OpenMP_CXX Threads::Threads)
target_link_libraries(fp8opt_core PUBLIC ${FP8OPT_DEPENDENCIES})

include(cmake/cuda.cmake)
fp8opt_add_library(fp8opt OBJECTS fp8opt_core fp8opt_backend
  PRIVATE hwy::hwy spdlog::spdlog OpenMP::OpenMP_CXX Threads::Threads ${FP8OPT_CUDA_RUNTIME})

add_library(fp8opt_rule INTERFACE)
add_library(fp8opt::rule ALIAS fp8opt_rule)
target_link_libraries(fp8opt_rule INTERFACE fp8opt::fp8opt)

add_subdirectory(comm)
add_subdirectory(layers)

if(FP8OPT_BUILD_EXAMPLES OR FP8OPT_BUILD_TESTS)
  include(cmake/libtorch.cmake)
endif()
if(FP8OPT_BUILD_TOOLS)
  add_subdirectory(tools)
endif()
if(FP8OPT_PYTHON)
  add_subdirectory(python)
endif()
if(FP8OPT_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(FP8OPT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(FP8OPT_INSTALL)
  include(cmake/package.cmake)
endif()
