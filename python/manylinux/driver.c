// UCX's CUDA modules need this library in place of NVIDIA's, which a wheel can neither carry nor count on.
//
// It names the driver's libraries as auxiliary filters. The loader brings those in where the host has them and goes on
// where it does not. There a CUDA module fails to load for want of their symbols, and UCX does without it.

#include <dlfcn.h>
#include <stddef.h>

// UCX's one call into the CUDA runtime. It comes from a hook on that runtime, so the program has loaded it by then.
int cudaGetSymbolSize(size_t* size, void const* symbol) {
  enum { kSharedObjectSymbolNotFound = 302 };
  void* const runtime = dlopen(CUDA_RUNTIME, RTLD_LAZY | RTLD_NOLOAD);
  if (runtime == NULL) return kSharedObjectSymbolNotFound;
  int (*const function)(size_t*, void const*) = dlsym(runtime, "cudaGetSymbolSize");
  int const status = function != NULL ? function(size, symbol) : kSharedObjectSymbolNotFound;
  dlclose(runtime);
  return status;
}
