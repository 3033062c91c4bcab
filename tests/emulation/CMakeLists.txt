# A stand-in for the CUDA runtime and the GPU, on which the backend's own sources run. Tests only.
include(emulation.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(fp8opt_emulation STATIC ${sources})
fp8opt_configure(fp8opt_emulation)
fp8opt_sanitize(fp8opt_emulation)
target_include_directories(fp8opt_emulation PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(fp8opt_emulation PUBLIC Threads::Threads)
# A shadow stack would refuse the switch between fibers, and AddressSanitizer would clean a stack at each one.
set_source_files_properties(fiber.cpp PROPERTIES COMPILE_OPTIONS "-fcf-protection=none;-fno-sanitize=all")

add_library(fp8opt_emulated_backend OBJECT)
fp8opt_configure(fp8opt_emulated_backend)
fp8opt_add_emulated_sources(fp8opt_emulated_backend ${FP8OPT_CUDA_SOURCES})
target_link_libraries(fp8opt_emulated_backend PRIVATE ${FP8OPT_DEPENDENCIES})

# The whole library, to link in place of fp8opt.
add_library(fp8opt_emulated STATIC $<TARGET_OBJECTS:fp8opt_core> $<TARGET_OBJECTS:fp8opt_emulated_backend>)
fp8opt_configure(fp8opt_emulated)
target_include_directories(fp8opt_emulated PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(fp8opt_emulated PUBLIC fp8opt_emulation ${FP8OPT_DEPENDENCIES})
