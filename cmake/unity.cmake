# Compiles each target's sources in batches, which takes less than half the time from scratch and more after an
# edit. Turn it on with CMAKE_PROJECT_fp8opt_INCLUDE, as the release preset does.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

function(fp8opt_batch_target target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  list(FILTER sources INCLUDE REGEX "[.]cpp$")
  list(FILTER sources EXCLUDE REGEX "[.]cu[.]cpp$")
  list(LENGTH sources count)
  if(count LESS 2)
    return()
  endif()
  list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/]")
  # An edit can bring in a name that clashes. Ninja refuses two spellings of one path.
  foreach(source IN LISTS sources)
    cmake_path(NORMAL_PATH source)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  endforeach()
  execute_process(COMMAND ${Python3_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/dev/batches.py ${sources}
    OUTPUT_VARIABLE batches OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header, where an unnamed namespace would be a mistake.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  string(REPLACE "\n" ";" batches "${batches}")
  set(index 0)
  foreach(batch IN LISTS batches)
    string(REPLACE "|" ";" batch "${batch}")
    list(LENGTH batch count)
    if(count GREATER 1)
      math(EXPR index "${index} + 1")
      set_source_files_properties(${batch} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${target}_${index})
    endif()
  endforeach()
endfunction()

function(fp8opt_batch_folder folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    fp8opt_batch_target(${target})
  endforeach()
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    fp8opt_batch_folder(${child})
  endforeach()
endfunction()

cmake_language(DEFER CALL fp8opt_batch_folder ${PROJECT_SOURCE_DIR})
