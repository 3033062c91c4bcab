find_package(GTest REQUIRED)
include(GoogleTest)
set(FP8OPT_IN_TESTS ON)
include(comm/mpi_tests.cmake)

file(GLOB sources CONFIGURE_DEPENDS support/*.cpp)
add_library(fp8opt_test_support STATIC ${sources})
# In an object of its own, so that a program can bring another main().
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
fp8opt_configure(fp8opt_test_support)
target_include_directories(fp8opt_test_support PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(fp8opt_test_support PRIVATE FP8OPT_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(fp8opt_test_support PUBLIC GTest::gmock ${FP8OPT_DEPENDENCIES})

# Compiles a folder's tests into NAME_objects, which other backends link again, and runs them as NAME.
function(fp8opt_add_tests name folder)
  get_filename_component(folder ${folder} ABSOLUTE)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_library(${name}_objects OBJECT ${sources})
  fp8opt_configure(${name}_objects)
  # Tests spend their time in the library, and compile twice as fast without optimization.
  target_compile_options(${name}_objects PRIVATE -Og)
  target_link_libraries(${name}_objects PUBLIC fp8opt_test_support)
  add_executable(${name})
  fp8opt_configure(${name})
  target_link_libraries(${name} PRIVATE ${name}_objects fp8opt_test_support fp8opt ${ARGN})
  if(FP8OPT_SANITIZE)
    add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)  # such a process is slow to start
  else()
    gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  endif()
endfunction()

foreach(folder tensor checkpoint optimizer runtime runtime/config runtime/resume)
  string(REPLACE "/" "_" name ${folder})
  fp8opt_add_tests(${name}_tests ${folder})
endforeach()

fp8opt_add_subdirectories()
