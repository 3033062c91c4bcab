# What is installed besides the libraries, and the archives that CPack makes of it.
include(CMakePackageConfigHelpers)

install(DIRECTORY include/fp8opt TYPE INCLUDE COMPONENT fp8opt)
install(FILES LICENSE README.md TYPE DOC COMPONENT fp8opt)
install(DIRECTORY docs TYPE DOC COMPONENT fp8opt)
if(TARGET fp8opt_cli)
  install(TARGETS fp8opt_cli COMPONENT fp8opt)
endif()

configure_package_config_file(cmake/fp8opt-config.cmake.in package/fp8opt-config.cmake
  INSTALL_DESTINATION ${FP8OPT_PACKAGE_DIR})
write_basic_package_version_file(package/fp8opt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/fp8opt-config.cmake
  ${PROJECT_BINARY_DIR}/package/fp8opt-config-version.cmake comm/nccl/FindNCCL.cmake
  DESTINATION ${FP8OPT_PACKAGE_DIR} COMPONENT fp8opt)

file(RELATIVE_PATH pkg_config_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
list(TRANSFORM OpenMP_CXX_LIB_NAMES PREPEND -l OUTPUT_VARIABLE pkg_config_private_libraries)
if(FP8OPT_CUDA)
  list(APPEND pkg_config_private_libraries -L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -ldl -lrt)
endif()
list(APPEND pkg_config_private_libraries -lhwy -lspdlog -lfmt -lstdc++ -lm)
list(JOIN pkg_config_private_libraries " " pkg_config_private_libraries)
configure_file(cmake/fp8opt.pc.in package/fp8opt.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/fp8opt.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
  COMPONENT fp8opt)

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

# The tarball has everything. Each library is a .deb of its own, so that the core's pulls in no MPI or BLAS.
set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_CONTACT "The fp8opt project")
set(CPACK_PACKAGE_FILE_NAME fp8opt-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_FP8OPT_PACKAGE_NAME fp8opt)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS ${PROJECT_BINARY_DIR}/lib ${CUDAToolkit_LIBRARY_DIR})
foreach(component MPI NCCL LAYERS)
  set(CPACK_DEBIAN_${component}_PACKAGE_DEPENDS "fp8opt (= ${PROJECT_VERSION})")
endforeach()
include(CPack)
