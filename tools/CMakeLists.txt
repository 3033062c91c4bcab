# The tensors that `fp8opt bench` and the other benchmarks time.
add_library(fp8opt_workload OBJECT bench/workload.cpp)
fp8opt_configure(fp8opt_workload)

# All of the command but main(), so that tests can run it in their own process.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.cpp)
list(REMOVE_ITEM cli_sources ${CMAKE_CURRENT_SOURCE_DIR}/cli/main.cpp)
add_library(fp8opt_commands STATIC ${cli_sources})
fp8opt_configure(fp8opt_commands)
target_link_libraries(fp8opt_commands PUBLIC fp8opt ${FP8OPT_DEPENDENCIES} PRIVATE fp8opt_workload CLI11::CLI11)
set_source_files_properties(cli/program.cpp PROPERTIES
  COMPILE_DEFINITIONS FP8OPT_VERSION_TEXT="${PROJECT_VERSION}"
  COMPILE_OPTIONS -O0)
set_source_files_properties(cli/bench/streaming.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # a Highway kernel

add_executable(fp8opt_cli cli/main.cpp)
fp8opt_configure(fp8opt_cli)
set_target_properties(fp8opt_cli PROPERTIES OUTPUT_NAME fp8opt)
target_link_libraries(fp8opt_cli PRIVATE fp8opt_commands)

if(NOT FP8OPT_SANITIZE)
  add_subdirectory(bench)
endif()
