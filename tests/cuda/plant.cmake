# cmake -DFROM=kernels/cuda -DTO=copy.cu -P plant.cmake
# Writes the Tensor Core kernels and those that handle experts' groups as one file, in a
# namespace of their own, with faults that planted_faults.h can switch on.

set(copied attention/schedule.h tensor_cores/fragment.h tensor_cores/swizzled_tile.h tensor_cores/ring.h
           attention/fragments.h attention/key_parts.h attention/flash_tiles.h attention/flash_gradients.h
           attention/hopper_tiles.h attention/hopper_pipeline.h attention/hopper_gradients.h
           attention/schedule.cu
           attention/key_parts.cu attention/flash_forward.cu attention/flash_backward.cu
           attention/hopper_forward.cu attention/hopper_backward.cu attention/hopper_fused_backward.cu
           matmul/hopper_schedule.h
           matmul/hopper_mainloop.h matmul/hopper_epilogue.h matmul/hopper_matmul.cu
           matmul/grouped_tiles.h matmul/grouped_mma.cu dequantize.cu elementwise.cu
           experts/sort_picks.cu linear_attention/chunk_tiles.h linear_attention/chunk_matrices.h
           linear_attention/chunk_sweeps.h linear_attention/chunk_gradients.h
           linear_attention/chunked_delta_rule.cu)
set(text "")
foreach(name ${copied})
  file(READ ${FROM}/${name} part)
  # scripts/reached.py follows the first line.
  string(APPEND text "// Made from \"kernels/cuda/${name}\"\n${part}")
endforeach()
list(JOIN copied | names)
string(REGEX REPLACE "#pragma once|#include \"kernels/cuda/(${names})\"" "" text "${text}")

function(plant old new)
  string(FIND "${text}" "${old}" at)
  if(at EQUAL -1)
    message(FATAL_ERROR "${FROM} no longer holds \"${old}\". Update ${CMAKE_CURRENT_LIST_FILE}.")
  endif()
  string(REPLACE "${old}" "${new}" text "${text}")
  set(text "${text}" PARENT_SCOPE)
endfunction()

plant("namespace lockstep::cuda" "namespace lockstep::cuda::faulty")
# One instance of each kernel is enough, and is quick to compile.
foreach(call "function(Instance<T, 256>())" "function(Instance<T, 128>())"
             "with_type(Instance<__half>())" "function(Instance<__half>())")
  plant("return ${call};" "return cudaErrorInvalidValue;")
endforeach()

plant("AwaitTiles();\n    if (key + kKeys < end) tiles.k"
      "CommitCopies();
    WaitCopies<0>();
    if (!Planted(Fault::kDroppedBarrier)) __syncthreads();
    if (key + kKeys < end) tiles.k")
plant("== 0 && query < a.tokens)" "== 0 && query < a.tokens + Planted(Fault::kIndexOffByOne))")
plant("key >= latest_first_key" "key + Planted(Fault::kUnmaskedKey) >= latest_first_key")
plant("first >= latest_first_key" "first + Planted(Fault::kUnmaskedKeyInBackward) >= latest_first_key")
plant("first + tiling_.rows - 1;" "first + tiling_.rows - 1 - Planted(Fault::kQueriesEndEarly);")
# Not in the ring of pieces, where a block that reads poison would never end.
set(of_pieces "std::is_same_v<Slot, Piece>")
plant("WaitForPhase(filled" "if (${of_pieces} || !Planted(Fault::kNoWaitForTile)) WaitForPhase(filled")
plant("WaitForPhase(released"
      "if (${of_pieces} || !Planted(Fault::kNoWaitForSlot)) WaitForPhase(released")
plant("AwaitSums<0>(d_v, d_k);\n        ring.Release(turn);"
      "if (Planted(Fault::kSlotReleasedEarly)) ring.Release(turn);
        AwaitSums<0>(d_v, d_k);
        if (!Planted(Fault::kSlotReleasedEarly)) ring.Release(turn);")
plant("CU_TENSOR_MAP_SWIZZLE_128B"
      "Planted(Fault::kWrongSwizzle) ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B")
plant("AwaitSums<0>(d_weights);" "if (!Planted(Fault::kSumsReadEarly)) AwaitSums<0>(d_weights);")
plant("-(first % chain_tokens_)" "(Planted(Fault::kTurnsOutOfOrder) ? first : -(first % chain_tokens_))")
plant("const bool deals_first = !AddsInOrder<Work>"
      "const bool deals_first = !AddsInOrder<Work> || Planted(Fault::kFirstPiecesDealt) ||
                                Planted(Fault::kNoWaitForEarlierTile)")
plant("WaitForCount(" "if (!Planted(Fault::kNoWaitForEarlierTile)) WaitForCount(")
plant("WaitForBulkWrites();" "if (!Planted(Fault::kTurnPassedEarly)) WaitForBulkWrites();")
plant("return RunHopper(op, queue);" "return faulty::RunHopper(op, queue);")

plant("return in_type(Instance<__half>());" "return cudaErrorInvalidValue;")
foreach(activation kGeGlu kClampedSwiGlu)
  plant("GateEpilogue<T, T, Activation::${activation}>" "GateEpilogue<T, T, Activation::kSwiGlu>")
endforeach()
plant("if (number > 0)" "if (number > 0 && !Planted(Fault::kNoWaitForTurn))")
plant("WgmmaWait<1>();\n      if (turn != first)"
      "if (!Planted(Fault::kSlotReleasedEarly)) WgmmaWait<1>();\n      if (turn != first)")
plant("AwaitSums<0>(sums.halves[0], sums.halves[1]);"
      "if (!Planted(Fault::kSumsReadEarly)) AwaitSums<0>(sums.halves[0], sums.halves[1]);")
plant("AwaitSums<0>(part);" "if (!Planted(Fault::kSumsReadEarly)) AwaitSums<0>(part);")
plant("row < tile.end_row" "row < tile.end_row + Planted(Fault::kIndexOffByOne)")
plant("col < a_.width;" "col < a_.width + Planted(Fault::kColumnPastTheEdge);")
plant("CeilDiv(left.cols, kBoxSide)"
      "(left.cols + (Planted(Fault::kLastStepDropped) ? 0 : kBoxSide - 1)) / kBoxSide")

plant("index -= tiles;" "index -= tiles - (tiles == 0 && Planted(Fault::kEmptyGroupMissed));")
plant("first.rows, stack.count}"
      "Planted(Fault::kGapBetweenExpertsRead) ? spacing : first.rows, stack.count}")
plant(".rows = end - row" ".rows = end - row - Planted(Fault::kGroupEndsEarly)")
plant(".depth = group_rows"
      ".depth = group_rows + (Planted(Fault::kGroupEndsLate) && group_rows > 0 && begin + group_rows < all_rows)")
plant("group_rows <= 0 && accumulate"
      "group_rows <= 0 && (accumulate || Planted(Fault::kEmptyGroupMissed))")
plant("__syncthreads();\n    stages[free_slot]"
      "if (!Planted(Fault::kDroppedBarrier)) __syncthreads();\n    stages[free_slot]")

plant("expert, start + size)" "expert, start + size + Planted(Fault::kGroupEndsLate))")
plant("if (run == 0)" "if (run == 0 && (size > 0 || !Planted(Fault::kEmptyGroupMissed)))")
plant("__syncwarp();\n    if (!counts)" "if (!Planted(Fault::kDroppedBarrier)) __syncwarp();\n    if (!counts)")
plant("row < rows.end; row += step"
      "row < rows.end - Planted(Fault::kGroupEndsEarly) + (rows.size() == 0 && Planted(Fault::kEmptyGroupMissed));
       row += step")
plant("RowsOfExpert(a.ends, expert).size() == 0"
      "(RowsOfExpert(a.ends, expert).size() == 0 && !Planted(Fault::kEmptyGroupMissed))")

plant("RunPass<kWideHead>(a, queue)" "cudaErrorInvalidValue")
plant("decays.start[i] < 0 ?" "decays.start[i] < 0 || Planted(Fault::kStateNotReset) ?")
plant("j >= start[i]" "j + Planted(Fault::kStateResetLate) >= start[i]")
plant("if (i == kTokens)" "if (i == kTokens || Planted(Fault::kGradientNotReset))")
plant("WaitCopies<kPending>();" "if (!Planted(Fault::kNoWaitForTile)) WaitCopies<kPending>();")
file(WRITE ${TO} "// Made from \"tests/cuda/plant.cmake\"
#include \"tests/cuda/planted_faults.h\"\n${text}")
