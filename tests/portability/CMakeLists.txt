# For tools/dev/check_portability.sh.
add_executable(print_digests EXCLUDE_FROM_ALL print_digests.cpp)
fp8opt_configure(print_digests)
target_link_libraries(print_digests PRIVATE fp8opt spdlog::spdlog)
