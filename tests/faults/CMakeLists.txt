# These tests replace operator new and the C library's file calls, so they have a program of their own.
if(TARGET fp8opt_commands)
  fp8opt_add_tests(faults_tests . thread_ranks_objects fp8opt_commands ${CMAKE_DL_LIBS})
endif()
