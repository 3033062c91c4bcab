# Finds what the library, the command and the extension need, or says in one message how to install all that is missing.
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
find_package(hwy QUIET)
find_package(nlohmann_json 3.10 QUIET)
find_package(spdlog QUIET)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
find_path(UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp)

function(fp8opt_require_packages)
  set(wanted ${ARGN})
  while(wanted)
    list(POP_FRONT wanted found in_apt in_dnf in_conda)
    if(NOT ${found})
      string(APPEND apt " ${in_apt}")
      string(APPEND dnf " ${in_dnf}")
      string(APPEND conda " ${in_conda}")
    endif()
  endwhile()
  if(apt)
    message(FATAL_ERROR "fp8opt needs libraries that are not installed. Run one of these, and try again:\n"
      "  sudo apt-get install${apt}\n"
      "  sudo dnf install${dnf}\n"
      "  conda install -c conda-forge${conda}\n")
  endif()
endfunction()

set(fp8opt_packages
  OpenMP_CXX_FOUND libomp-dev libomp-devel llvm-openmp
  hwy_FOUND libhwy-dev highway-devel libhwy
  nlohmann_json_FOUND nlohmann-json3-dev json-devel nlohmann_json
  spdlog_FOUND libspdlog-dev spdlog-devel spdlog
  XXHASH_INCLUDE_DIR libxxhash-dev xxhash-devel xxhash
  UTFCPP_INCLUDE_DIR libutfcpp-dev utf8cpp-devel utfcpp)
if(FP8OPT_BUILD_TOOLS)
  find_package(CLI11 QUIET)
  list(APPEND fp8opt_packages CLI11_FOUND libcli11-dev cli11-devel cli11)
endif()
if(FP8OPT_PYTHON)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  list(APPEND fp8opt_packages Python_FOUND python3-dev python3-devel python)
endif()
fp8opt_require_packages(${fp8opt_packages})
