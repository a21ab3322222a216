# Finds NVIDIA's compiler and libraries, in a toolkit or among the packages that
# scripts/install-cuda.sh fetched. Without them only the CPU back end is built.

set(LOCKSTEP_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO")
set(LOCKSTEP_CUDA_ARCHITECTURES "80;86;89;90;100;120" CACHE STRING
    "GPUs to compile for; the first also gets PTX, which any later one can run")
option(LOCKSTEP_FEW_ARCHITECTURES "Compile for sm_80 and sm_90 alone, as the tests do" OFF)
if(LOCKSTEP_FEW_ARCHITECTURES)
  set(LOCKSTEP_CUDA_ARCHITECTURES 80 90)
endif()
set(LOCKSTEP_CUDA_MAJOR 0)
if(NOT LOCKSTEP_CUDA)
  return()
endif()

set(wheels "$ENV{XDG_CACHE_HOME}")
if(NOT wheels)
  set(wheels "$ENV{HOME}/.cache")
endif()
set(test_wheels ${wheels}/lockstep/nvidia-test/wheels)
string(APPEND wheels /lockstep/nvidia/wheels)
find_program(LOCKSTEP_NVCC nvcc HINTS ENV CUDA_HOME
             PATHS /usr/local/cuda ${wheels}/nvidia/cu13 PATH_SUFFIXES bin)
set(roots ${wheels}/nvidia/cu13 ${wheels}/nvidia/nccl ${wheels}/nvidia/cudnn ${wheels})
if(LOCKSTEP_NVCC)
  file(REAL_PATH ${LOCKSTEP_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH folder)
  cmake_path(GET folder PARENT_PATH toolkit)
  list(PREPEND roots ${toolkit})
  execute_process(COMMAND ${LOCKSTEP_NVCC} --version OUTPUT_VARIABLE text)
  string(REGEX MATCH "release (([0-9]+)\\.[0-9]+)" text "${text}")
  set(LOCKSTEP_CUDA_VERSION ${CMAKE_MATCH_1})
  set(LOCKSTEP_CUDA_MAJOR ${CMAKE_MATCH_2})
endif()

macro(find_nvidia_header name file)
  find_path(LOCKSTEP_${name}_INCLUDE ${file} HINTS ${roots} PATH_SUFFIXES include)
endmacro()
# Wheels hold only the versioned names.
macro(find_nvidia_library name file)
  find_library(LOCKSTEP_${name}_LIBRARY ${file} HINTS ${roots} PATH_SUFFIXES lib64 lib)
endmacro()
find_nvidia_header(CUDART cuda_runtime.h)
find_nvidia_header(CUBLAS cublasLt.h)
find_nvidia_header(NCCL nccl.h)
find_nvidia_header(NVTX nvtx3/nvToolsExt.h)
find_nvidia_header(NVML nvml.h)
find_nvidia_header(CUDNN cudnn.h)
find_nvidia_header(CUDNN_FRONTEND cudnn_frontend.h)
find_nvidia_library(CUDART libcudart.so.${LOCKSTEP_CUDA_MAJOR})
find_nvidia_library(CUBLAS libcublasLt.so.${LOCKSTEP_CUDA_MAJOR})
find_nvidia_library(NCCL libnccl.so.2)
find_nvidia_library(CUDNN libcudnn.so.9)
find_program(LOCKSTEP_CUOBJDUMP cuobjdump HINTS ${roots} PATH_SUFFIXES bin)
find_path(LOCKSTEP_CUTLASS_INCLUDE cute/tensor.hpp HINTS ${test_wheels}/cutlass_library/source/include)
find_path(LOCKSTEP_PINNED_CUDNN libcudnn.so.9 NO_DEFAULT_PATH
          PATHS ${wheels}/nvidia/cudnn/lib ${test_wheels}/nvidia/cudnn/lib)

set(missing "")
foreach(part NVCC CUDART_INCLUDE CUDART_LIBRARY CUBLAS_INCLUDE CUBLAS_LIBRARY
             NCCL_INCLUDE NCCL_LIBRARY NVTX_INCLUDE)
  if(NOT LOCKSTEP_${part})
    list(APPEND missing LOCKSTEP_${part})
  endif()
endforeach()
# 12.8 is the first that compiles for Blackwell.
if(LOCKSTEP_NVCC AND LOCKSTEP_CUDA_VERSION VERSION_LESS 12.8)
  set(missing "CUDA 12.8 or newer (${LOCKSTEP_NVCC} is ${LOCKSTEP_CUDA_VERSION})")
endif()
if(missing)
  list(JOIN missing ", " missing)
  set(advice "Not found: ${missing}. Run scripts/install-cuda.sh, or set CUDA_HOME.")
  if(NOT LOCKSTEP_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "${advice}")
  endif()
  message(STATUS "Building without the CUDA back end. ${advice}")
  return()
endif()
set(LOCKSTEP_HAVE_CUDA ON)

add_library(lockstep_cuda_headers INTERFACE)
target_include_directories(lockstep_cuda_headers SYSTEM INTERFACE
  ${LOCKSTEP_CUDART_INCLUDE} ${LOCKSTEP_CUDART_INCLUDE}/cccl
  ${LOCKSTEP_CUBLAS_INCLUDE} ${LOCKSTEP_NCCL_INCLUDE} ${LOCKSTEP_NVTX_INCLUDE})

# The real libraries.
add_library(lockstep_nvidia INTERFACE)
target_link_libraries(lockstep_nvidia INTERFACE lockstep_cuda_headers
  ${LOCKSTEP_CUBLAS_LIBRARY} ${LOCKSTEP_CUDART_LIBRARY} ${LOCKSTEP_NCCL_LIBRARY})
if(LOCKSTEP_CUDNN_LIBRARY AND LOCKSTEP_CUDNN_INCLUDE AND LOCKSTEP_CUDNN_FRONTEND_INCLUDE)
  set(LOCKSTEP_HAVE_CUDNN ON)
endif()

# lockstep_compile_cuda(OBJECTS [ONLY_FOR|FROM ARCHITECTURE] SOURCES FILE.cu...) sets
# OBJECTS to nvcc's output for each file, and leaves ptxas's report beside each
# as FILE.cu.o.txt. It calls nvcc itself because Debian 12's CMake cannot ask it
# for C++20.
function(lockstep_compile_cuda objects)
  cmake_parse_arguments(arg "" "ONLY_FOR;FROM" SOURCES ${ARGN})
  # One pass makes PTX for the oldest GPU, which ptxas assembles for each.
  list(GET LOCKSTEP_CUDA_ARCHITECTURES 0 oldest)
  if(arg_FROM GREATER oldest)
    set(oldest ${arg_FROM})
  endif()
  set(codes "")
  foreach(architecture ${LOCKSTEP_CUDA_ARCHITECTURES})
    if(NOT architecture LESS oldest)
      string(APPEND codes sm_${architecture},)
    endif()
  endforeach()
  set(code "arch=compute_${oldest},code=[${codes}compute_${oldest}]")
  if(arg_ONLY_FOR)
    set(code "arch=compute_${arg_ONLY_FOR},code=sm_${arg_ONLY_FOR}")
  endif()
  set(flags -std=c++20 -O3 --expt-relaxed-constexpr -ccbin ${CMAKE_CXX_COMPILER}
            -I${PROJECT_SOURCE_DIR} -Xcompiler=-fPIE -Xptxas=-v -Xfatbin=-compress-all
            -gencode=${code})
  if(LOCKSTEP_WERROR)
    list(APPEND flags --Werror=all-warnings)
  endif()
  set(outputs "")
  foreach(source ${arg_SOURCES})
    cmake_path(GET source FILENAME name)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
    add_custom_command(OUTPUT ${object} BYPRODUCTS ${object}.txt
      COMMAND sh -c [["$@" 2>"$0" || { grep -v '^ptxas info\|bytes spill' "$0"; exit 1; }]]
              ${object}.txt ${LOCKSTEP_NVCC} ${flags} -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building CUDA object ${name}.o" VERBATIM)
    list(APPEND outputs ${object})
  endforeach()
  set(${objects} ${outputs} PARENT_SCOPE)
endfunction()
