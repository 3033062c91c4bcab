# The tests' own code is left out, so that ccache has it from the release build. That halves the time.
# So is debug information, which adds a sixth: for line numbers in a stack trace, set CMAKE_CXX_FLAGS to -g1.
function(fp8opt_sanitize target)
  if(FP8OPT_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${FP8OPT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -Og -DFP8OPT_DEBUG_CHECKS)
  endif()
endfunction()

# With CMAKE_UNITY_BUILD, the .cpp files that the target has so far are compiled as one for each folder. That takes
# less than half the time from scratch, and a new file changes no other folder's object.
function(fp8opt_group_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "[.]cpp$")
  list(LENGTH sources count)
  if(count LESS 2)
    return()
  endif()
  foreach(source IN LISTS sources)
    get_filename_component(path ${source} ABSOLUTE)
    file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${path}/..)
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Compiler settings for the project's own targets. None of them reaches a consumer.
function(fp8opt_configure target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
  # Equal bits need IEEE arithmetic with no implied FMA, even under a parent project's -Ofast.
  set(flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers -fno-fast-math -fno-math-errno -ffp-contract=off)
  fp8opt_group_by_folder(${target})
  if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND flags -Wno-subobject-linkage)  # GCC takes an included source for a header
  endif()
  if(FP8OPT_WERROR)
    list(APPEND flags -Werror)
  endif()
  if(FP8OPT_SANITIZE)
    target_link_options(${target} PUBLIC -fsanitize=${FP8OPT_SANITIZE})
  endif()
  if(NOT FP8OPT_IN_TESTS)
    fp8opt_sanitize(${target})
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# Adds each folder below this one that has its own CMakeLists.txt.
function(fp8opt_add_subdirectories)
  file(GLOB lists CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*/CMakeLists.txt)
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()
