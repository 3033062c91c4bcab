# The tests' own code is left out, so that ccache has it from the release build. That halves the time.
# So is debug information, which adds a sixth: for line numbers in a stack trace, set CMAKE_CXX_FLAGS to -g1.
function(fp8opt_sanitize target)
  if(FP8OPT_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${FP8OPT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -Og)
  endif()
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

# Adds the .cpp files that stand directly in each folder.
function(fp8opt_add_folders target)
  foreach(folder IN LISTS ARGN)
    file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/*.cpp)
    target_sources(${target} PRIVATE ${sources})
  endforeach()
endfunction()

# Adds the .cpp files at any depth of each top-level folder, except those that need CUDA, MPI or NCCL.
function(fp8opt_add_layers target)
  foreach(layer IN LISTS ARGN)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/${layer}/*.cpp)
    list(FILTER sources EXCLUDE REGEX "/(cuda|mpi|nccl)/")
    list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
    target_sources(${target} PRIVATE ${sources})
  endforeach()
endfunction()

# Adds each folder below this one that has its own CMakeLists.txt.
function(fp8opt_add_subdirectories)
  file(GLOB lists CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*/CMakeLists.txt)
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()
