# libFuzzer targets for the checkpoint readers. They need Clang and are built only by name; see run.sh.
set(FP8OPT_IN_TESTS OFF)  # this is the library's own code
add_library(fp8opt_fuzzed STATIC EXCLUDE_FROM_ALL ../../tensor/cuda/no_cuda.cpp)
fp8opt_add_layers(fp8opt_fuzzed base tensor checkpoint)
fp8opt_configure(fp8opt_fuzzed)
set_target_properties(fp8opt_fuzzed PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_definitions(fp8opt_fuzzed PRIVATE XXH_INLINE_ALL)
target_link_libraries(fp8opt_fuzzed PUBLIC ${FP8OPT_DEPENDENCIES})

foreach(name manifest_fuzzer safetensors_fuzzer)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cpp)
  fp8opt_configure(${name})
  target_compile_definitions(${name} PRIVATE FP8OPT_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
  target_link_libraries(${name} PRIVATE fp8opt_fuzzed)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
