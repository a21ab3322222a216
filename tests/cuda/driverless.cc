// A libcuda.so.1 that takes compiled kernels and does nothing with them, which
// is all that cuDNN needs to build a plan. Unused arguments are left
// undeclared.

namespace {

constexpr int kSuccess = 0;
constexpr int kNotSupported = 801;

int Pretend(void** handle) {
  static int anything;
  *handle = &anything;
  return kSuccess;
}

}  // namespace

extern "C" {

int cuLibraryLoadData(void** library) { return Pretend(library); }
int cuLibraryGetKernel(void** kernel) { return Pretend(kernel); }
int cuKernelGetFunction(void** function) { return Pretend(function); }
int cuLibraryUnload() { return kSuccess; }
int cuKernelSetAttribute() { return kSuccess; }
int cuFuncSetAttribute() { return kSuccess; }

// cuDNN insists that the rest exist.
#define REFUSE(name) \
  int name() { return kNotSupported; }
REFUSE(cuCtxGetCurrent)
REFUSE(cuCtxGetLimit)
REFUSE(cuCtxPopCurrent)
REFUSE(cuCtxPushCurrent)
REFUSE(cuDeviceGet)
REFUSE(cuDeviceGetCount)
REFUSE(cuDriverGetVersion)
REFUSE(cuGetErrorName)
REFUSE(cuGetErrorString)
REFUSE(cuKernelGetAttribute)
REFUSE(cuLaunchCooperativeKernel)
REFUSE(cuLaunchKernel)
REFUSE(cuLaunchKernelEx)
REFUSE(cuLibraryLoadFromFile)
REFUSE(cuLinkAddData)
REFUSE(cuLinkComplete)
REFUSE(cuLinkCreate)
REFUSE(cuLinkDestroy)
REFUSE(cuOccupancyMaxPotentialClusterSize)
REFUSE(cuStreamGetCtx)

}  // extern "C"
