# cmake -DFROM=flash_forward.cu -DTO=copy.cu -P plant.cmake
# Writes the copy with two faults that planted_faults.h can switch on.

file(READ ${FROM} text)
function(plant old new)
  string(FIND "${text}" "${old}" at)
  if(at EQUAL -1)
    message(FATAL_ERROR "${FROM} no longer holds \"${old}\". Update ${CMAKE_CURRENT_LIST_FILE}.")
  endif()
  string(REPLACE "${old}" "${new}" text "${text}")
  set(text "${text}" PARENT_SCOPE)
endfunction()

plant("AwaitTiles();\n    if (key + kKeys < end)"
      "CommitCopies();
    WaitCopies<0>();
    if (planted != Fault::kDroppedBarrier) __syncthreads();
    if (key + kKeys < end)")
plant("query < a.tokens)" "query < a.tokens + (planted == Fault::kIndexOffByOne ? 1 : 0))")
plant("RunFlash(" "RunPlantedFlash(")
plant("FlashSupports(" "PlantedFlashSupports(")
file(WRITE ${TO} "#include \"tests/cuda/planted_faults.h\"\n${text}")
