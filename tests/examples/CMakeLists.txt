if(NOT FP8OPT_BUILD_EXAMPLES)
  return()
endif()

# The limits are a tenth of the sine's variance, and 3 nats where guessing bytes costs 5.5.
set(resume_test ${CMAKE_CURRENT_SOURCE_DIR}/resume_test.sh)
add_test(NAME c_arena COMMAND ${resume_test} 0.05 $<TARGET_FILE:c_arena> @)
add_test(NAME own_optimizer COMMAND own_optimizer)
if(TARGET train_libtorch)
  foreach(dtype fp16 bf16)
    add_test(NAME train_libtorch.${dtype}
      COMMAND ${resume_test} 3 $<TARGET_FILE:train_libtorch> ${PROJECT_SOURCE_DIR}/LICENSE @ ${dtype})
  endforeach()
endif()

if(NOT TARGET train_gpt)
  return()
endif()

fp8opt_add_tests(examples_tests . gpt)
set(program_test ${CMAKE_CURRENT_SOURCE_DIR}/program_test.sh $<TARGET_FILE:train_gpt>)
add_test(NAME train_gpt.program COMMAND ${program_test})
add_test(NAME train_gpt.doctor COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/doctor_test.sh
  $<TARGET_FILE:train_gpt> $<TARGET_FILE:fp8opt_cli> ${PROJECT_SOURCE_DIR}/LICENSE)

if(TARGET fp8opt::mpi)
  fp8opt_add_mpi_tests(examples_mpi_tests RANKS 2 4 SOURCES mpi/ranks_test.cpp)
  target_link_libraries(examples_mpi_tests PRIVATE gpt)
  add_test(NAME train_gpt.program_on_2_ranks
    COMMAND ${program_test} ${PROJECT_SOURCE_DIR}/tests/comm/mpirun.sh 2)
  set_tests_properties(train_gpt.program_on_2_ranks PROPERTIES
    LABELS mpi PROCESSORS 2 TIMEOUT 300 ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
endif()
