include_guard(GLOBAL)
include(CheckCXXSourceRuns)

check_cxx_source_runs("int main() { return __builtin_cpu_supports(\"fma\") ? 0 : 1; }" FP8OPT_HOST_HAS_FMA)

# Compiles .cu and .cpp files that use CUDA against the emulation. The headers in include/ take the place of
# those of the same name.
function(fp8opt_add_emulated_sources target)
  foreach(source IN LISTS ARGN)
    get_filename_component(source ${source} ABSOLUTE)
    if(source MATCHES "[.]cu$")
      file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
      set(source ${PROJECT_BINARY_DIR}/emulated/${name}.cpp)
      file(CONFIGURE OUTPUT ${source} CONTENT "#define FP8OPT_CUDA_RULES 1\n#include <cuda_runtime.h>\n#include \"${name}\"\n")
      set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # as under nvcc
    endif()
    target_sources(${target} PRIVATE ${source})
  endforeach()
  fp8opt_group_by_folder(${target})
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/include)
  target_compile_options(${target} PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing
    $<$<BOOL:${FP8OPT_HOST_HAS_FMA}>:-mfma>)
  target_link_libraries(${target} PUBLIC fp8opt_emulation)
  fp8opt_sanitize(${target})
endfunction()

function(fp8opt_add_emulated_program name)
  add_executable(${name})
  fp8opt_configure(${name})
  fp8opt_add_emulated_sources(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE fp8opt_emulated)
endfunction()
