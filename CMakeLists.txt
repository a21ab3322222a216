cmake_minimum_required(VERSION 3.25)
project(Lockstep VERSION 0.1.0 LANGUAGES C CXX)

option(LOCKSTEP_BUILD_TESTS "Build the tests and benchmarks" ON)
# Other compilers' warnings must not stop a user, since CI has not seen them.
if(DEFINED ENV{CI} OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND
                       CMAKE_CXX_COMPILER_VERSION MATCHES "^12\\."))
  set(strict ON)
endif()
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" ${strict})
set(LOCKSTEP_SANITIZE "" CACHE STRING "Value for -fsanitize=, or empty")

include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

foreach(folder base store proto output model config plan fit data hub kernels comm worker server cli)
  add_subdirectory(${folder})
endforeach()

if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  include(cmake/python_tests.cmake)
  add_subdirectory(tests)
  add_subdirectory(bench EXCLUDE_FROM_ALL)
  add_subdirectory(bench/step EXCLUDE_FROM_ALL)
endif()

# `lockstep` looks for its workers in its own folder.
if(LOCKSTEP_HAVE_CUDA)
  add_dependencies(lockstep lockstep-worker-cuda)
endif()
include(cmake/packaging.cmake)
