# The example, the tests and the benchmark of fp8opt/torch.h are built if Torch_ROOT names a libtorch.
if(NOT Torch_ROOT)
  return()
endif()

# Its package file changes the flags of the scope that calls it.
function(fp8opt_find_libtorch)
  set(CMAKE_MESSAGE_LOG_LEVEL ERROR)  # it warns of optional parts
  find_package(Torch REQUIRED)
endfunction()
fp8opt_find_libtorch()

# libtorch's headers take most of a minute to compile, so its programs share them precompiled.
add_library(fp8opt_torch_headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/torch_headers.cpp)
file(CONFIGURE OUTPUT torch_headers.cpp CONTENT "")
target_precompile_headers(fp8opt_torch_headers PRIVATE <torch/torch.h>)

function(fp8opt_configure_torch target)
  fp8opt_configure(${target})
  target_compile_options(${target} PRIVATE -O0 -fPIC)
  # The shared library keeps its dependencies apart from the versions that come with libtorch.
  target_link_libraries(${target} PRIVATE fp8opt_shared torch)
  # conda-forge's needs a newer C++ runtime than the system may have, and brings it.
  if(EXISTS ${Torch_ROOT}/lib/libstdc++.so.6)
    target_link_libraries(${target} PRIVATE ${Torch_ROOT}/lib/libstdc++.so.6)
  endif()
  if(NOT target STREQUAL fp8opt_torch_headers)
    target_precompile_headers(${target} REUSE_FROM fp8opt_torch_headers)
  endif()
endfunction()
fp8opt_configure_torch(fp8opt_torch_headers)

# conda-forge's PyTorch has Python beside libtorch, and then the manual's Python is tested too.
find_program(FP8OPT_TORCH_PYTHON python PATHS ${Torch_ROOT}/bin NO_DEFAULT_PATH)
