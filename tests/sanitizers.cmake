# The test programs that run under a sanitizer. What each one covers follows from
# what it links, and goes to sanitized_tests.json for scripts/reached.py.

# Adds a target, and all of ours that it links, to the list that `into` names.
function(lockstep_add_linked into target)
  if(NOT TARGET ${target} OR target IN_LIST ${into})
    return()
  endif()
  get_property(imported TARGET ${target} PROPERTY IMPORTED)
  if(imported)
    return()
  endif()
  list(APPEND ${into} ${target})
  get_property(own TARGET ${target} PROPERTY LINK_LIBRARIES)
  get_property(passed_on TARGET ${target} PROPERTY INTERFACE_LINK_LIBRARIES)
  foreach(library IN LISTS own passed_on)
    lockstep_add_linked(${into} ${library})
  endforeach()
  return(PROPAGATE ${into})
endfunction()

# lockstep_sanitize(PRESET PROGRAM [RUNS PROGRAM...] [ONLY|EXCEPT REGEX]
#                   [IGNORES LIBRARY...] [LAST_RESORT])
# RUNS names the programs that its tests start, and IGNORES the libraries whose
# changes need not start it. A LAST_RESORT is slow to build, so a change starts it
# only for a file that no earlier one here covers.
function(lockstep_sanitize preset program)
  cmake_parse_arguments(PARSE_ARGV 2 arg LAST_RESORT "ONLY;EXCEPT" "RUNS;IGNORES")
  if(NOT TARGET ${program})
    message(FATAL_ERROR "There is no test program ${program} to run under ${preset}.")
  endif()
  if(arg_RUNS)
    add_dependencies(${program} ${arg_RUNS})
  endif()
  set(linked "")
  foreach(root ${program} ${arg_RUNS})
    lockstep_add_linked(linked ${root})
  endforeach()
  list(REMOVE_ITEM linked ${arg_IGNORES})
  list(JOIN linked "\", \"" linked)
  string(TOLOWER ${arg_LAST_RESORT} last_resort)
  string(CONFIGURE [[{"preset": "@preset@", "program": "@program@", "last_resort": @last_resort@,
  "only": "@arg_ONLY@", "except": "@arg_EXCEPT@", "targets": ["@linked@"]}]] entry @ONLY)
  string(JSON sanitized SET "${sanitized}" 999 "${entry}")
  return(PROPAGATE sanitized)
endfunction()

set(sanitized "[]")
foreach(name base chat config control data jinja kernels cuda_kernels safetensors step_loop tokenizer)
  lockstep_sanitize(asan ${name}_test)
endforeach()
lockstep_sanitize(asan records_test RUNS lockstep-tables)
lockstep_sanitize(tsan step_loop_test)
# Those two suites have one thread, and so has the plan's dry run of the layers.
lockstep_sanitize(tsan server_test EXCEPT "^(StateMachine|Simulation)[.]" IGNORES lockstep_layers)
lockstep_sanitize(tsan agent_test IGNORES lockstep_layers)

# The command line, and a worker's threads: its link, its saver and its loop.
# Only short jobs, since their steps are far slower there.
string(JOIN | whole_jobs "RealCluster[.](AJobSpans|CancelSaves)" Resume.SavingAtEveryStep
       DecodesFromItsCache.*/llama)
lockstep_sanitize(tsan end_to_end_test RUNS lockstep lockstep-worker ONLY ${whole_jobs} LAST_RESORT)
if(TARGET cuda_backend_test)
  lockstep_sanitize(asan cuda_backend_test LAST_RESORT)
endif()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/sanitized_tests.json CONTENT "${sanitized}" @ONLY)

if(LOCKSTEP_RPC_TEST_DEPS)
  target_link_libraries(lockstep PRIVATE ${LOCKSTEP_RPC_TEST_DEPS})
endif()
