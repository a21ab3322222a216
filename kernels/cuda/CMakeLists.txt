# The host's side, which needs kernels and NVIDIA's libraries from whoever links
# it: the real ones below, or the tests' harness.
lockstep_library(cuda_host
  SOURCES attention/cudnn_engine.cc attention/engines_by_kind.cc attention/own_engines.cc
          attention/trial.cc
          cuda_device.cc cuda_graph.cc cuda_stream.cc health.cc matmul/cublas_plan.cc
          matmul/engine.cc matmul/grouped_engine.cc trial_bench.cc
  DEPS lockstep_cuda_headers lockstep_kernels ${CMAKE_DL_LIBS})

set(sources activation.cu attention/decode.cu attention/document_table.cu
            attention/flash_backward.cu attention/flash_forward.cu attention/key_parts.cu
            attention/plain_attention.cu attention/schedule.cu attention/sinks.cu
            attention/wide_attention.cu cross_entropy.cu
            experts/balance_loss.cu experts/combine.cu experts/copy_stack.cu
            experts/route_tokens.cu experts/scale_picks.cu experts/sort_picks.cu
            dequantize.cu distillation.cu elementwise.cu embedding.cu matmul/known_values.cu norm.cu
            optimizer.cu preference.cu rope.cu matmul/grouped_mma.cu matmul/grouped_plain.cu
            matmul/dropout_mma.cu matmul/lora_dropout.cu
            linear_attention/chunked_delta_rule.cu linear_attention/convolution.cu
            linear_attention/gates.cu linear_attention/plain_delta_rule.cu)
set(hopper_sources attention/hopper_backward.cu attention/hopper_forward.cu
                   attention/hopper_fused_backward.cu matmul/hopper_matmul.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM hopper_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
lockstep_compile_cuda(objects SOURCES ${sources})
lockstep_compile_cuda(hopper_objects ONLY_FOR 90a SOURCES ${hopper_sources})
# Older GPUs' PTX would round to FP8 in software.
set(fp8_sources fp8.cu norm_fp8.cu)
list(TRANSFORM fp8_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
lockstep_compile_cuda(fp8_objects FROM 89 SOURCES ${fp8_sources})
list(APPEND sources ${fp8_sources})
list(APPEND objects ${fp8_objects})
lockstep_library(cuda_kernels SOURCES ${objects} ${hopper_objects} DEPS lockstep_nvidia lockstep_kernels)
set_target_properties(lockstep_cuda_kernels PROPERTIES LINKER_LANGUAGE CXX
  CUDA_SOURCES "${sources};${hopper_sources}" CUDA_OBJECTS "${objects};${hopper_objects}")

lockstep_library(no_cudnn SOURCES attention/cudnn_absent.cc DEPS lockstep_cuda_host)
if(LOCKSTEP_HAVE_CUDNN)
  lockstep_library(cudnn SOURCES attention/cudnn_plan.cc DEPS lockstep_cuda_host)
  target_include_directories(lockstep_cudnn SYSTEM PUBLIC ${LOCKSTEP_CUDNN_INCLUDE}
                             PRIVATE ${LOCKSTEP_CUDNN_FRONTEND_INCLUDE})
  target_compile_definitions(lockstep_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB
                             NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING)
  # It is loaded only if a job can use it, from where the build found it.
  cmake_path(GET LOCKSTEP_CUDNN_LIBRARY PARENT_PATH cudnn_folder)
  target_link_options(lockstep_cudnn INTERFACE LINKER:-rpath,${cudnn_folder})
  # The frontend only describes graphs, and takes minutes to optimise.
  target_compile_options(lockstep_cudnn PRIVATE -O0)
else()
  add_library(lockstep_cudnn ALIAS lockstep_no_cudnn)
endif()

add_library(lockstep_cuda INTERFACE)
target_link_libraries(lockstep_cuda INTERFACE lockstep_cudnn lockstep_cuda_host
                                              lockstep_cuda_kernels)
