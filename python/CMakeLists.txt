# The extension behind the Python package. It holds the library and the command, and links neither libtorch nor OpenMP.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(fp8opt_python STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
fp8opt_configure(fp8opt_python)
set_target_properties(fp8opt_python PROPERTIES OUTPUT_NAME _native CUDA_RUNTIME_LIBRARY None
  INSTALL_RPATH_USE_LINK_PATH ON EXCLUDE_FROM_ALL ON)
target_link_libraries(fp8opt_python PRIVATE fp8opt_commands)
# The first drops OpenMP's runtime, and the second keeps our CUDA runtime apart from PyTorch's.
target_link_options(fp8opt_python PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL)
install(TARGETS fp8opt_python LIBRARY DESTINATION fp8opt COMPONENT python EXCLUDE_FROM_ALL)
