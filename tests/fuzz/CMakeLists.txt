# libFuzzer targets for the readers. They need Clang and are built only by name; see run.sh.
set(FP8OPT_IN_TESTS OFF)  # they hold the readers' inline code, which has to be instrumented
foreach(name config_fuzzer manifest_fuzzer safetensors_fuzzer)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cpp)
  fp8opt_configure(${name})
  target_compile_definitions(${name} PRIVATE FP8OPT_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
  target_link_libraries(${name} PRIVATE fp8opt ${FP8OPT_DEPENDENCIES})
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
