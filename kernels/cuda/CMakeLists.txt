# The host's side, which needs kernels and NVIDIA's libraries from whoever links
# it: the real ones below, or the tests' harness.
lockstep_library(cuda_host
  SOURCES attention_trial.cc builtin_attention.cc cuda_device.cc cuda_graph.cc
          cuda_stream.cc health.cc matmul.cc
  DEPS lockstep_cuda_headers lockstep_kernels ${CMAKE_DL_LIBS})

set(sources activation.cu cross_entropy.cu elementwise.cu embedding.cu
            flash_backward.cu flash_forward.cu norm.cu optimizer.cu
            plain_attention.cu rope.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
lockstep_compile_cuda(objects ${sources})
lockstep_library(cuda_kernels SOURCES ${objects} DEPS lockstep_nvidia)
set_target_properties(lockstep_cuda_kernels PROPERTIES LINKER_LANGUAGE CXX
                      CUDA_SOURCES "${sources}" CUDA_OBJECTS "${objects}")

lockstep_library(no_cudnn SOURCES cudnn_absent.cc DEPS lockstep_cuda_host)
if(LOCKSTEP_HAVE_CUDNN)
  lockstep_library(cudnn SOURCES cudnn_attention.cc cudnn_plan.cc DEPS lockstep_cuda_host)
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
