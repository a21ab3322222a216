find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

add_library(faults MODULE faults.cc)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(faults PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

# Each test method is a CTest test.
file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
foreach(script ${scripts})
  cmake_path(GET script STEM suite)
  string(REPLACE "test_" "cluster." suite ${suite})
  file(STRINGS ${script} methods REGEX "^    def test_")
  list(TRANSFORM methods REPLACE "^    def test_([a-z0-9_]+).*" "\\1")
  foreach(method ${methods})
    add_test(NAME ${suite}.${method}
             COMMAND Python3::Interpreter -B ${script} -k *.test_${method})
    set_tests_properties(${suite}.${method} PROPERTIES
      LABELS cluster_test SKIP_RETURN_CODE 77
      ENVIRONMENT LOCKSTEP_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  endforeach()
endforeach()

add_test(NAME cluster.soak
         COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/soak.py
                 --faults 8 --steps 100)
set_tests_properties(cluster.soak PROPERTIES LABELS cluster_test
  ENVIRONMENT LOCKSTEP_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
