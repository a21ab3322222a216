find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

add_library(faults MODULE faults.cc)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(faults PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

# lockstep_cluster_tests(GROUP [VARIABLE=VALUE...]) makes each method in this
# folder's test_*.py a CTest test. They can import the modules in tests/cluster.
function(lockstep_cluster_tests group)
  find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
  set(environment LOCKSTEP_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
                  PYTHONPATH=${CMAKE_CURRENT_FUNCTION_LIST_DIR} ${ARGN})
  file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
  foreach(script ${scripts})
    cmake_path(GET script STEM suite)
    string(REPLACE "test_" "${group}." suite ${suite})
    file(STRINGS ${script} methods REGEX "^    def test_")
    list(TRANSFORM methods REPLACE "^    def test_([a-z0-9_]+).*" "\\1")
    foreach(method ${methods})
      add_test(NAME ${suite}.${method}
               COMMAND Python3::Interpreter -B ${script} -k *.test_${method})
      set_tests_properties(${suite}.${method} PROPERTIES
        LABELS ${group}_test SKIP_RETURN_CODE 77 ENVIRONMENT "${environment}")
    endforeach()
  endforeach()
endfunction()

lockstep_cluster_tests(cluster)

add_test(NAME cluster.soak
         COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/soak.py
                 --faults 14 --steps 100)
set_tests_properties(cluster.soak PROPERTIES LABELS cluster_test
  ENVIRONMENT LOCKSTEP_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
