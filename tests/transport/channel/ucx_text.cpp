#include "transport/channel/ucx_text.hpp"

#include <dlfcn.h>
#include <ucp/api/ucp.h>

using kvferry::test::ucxText;

extern "C" void ucp_context_print_info(ucp_context_h context, FILE* stream) {
  static auto* const real =
      reinterpret_cast<decltype(&ucp_context_print_info)>(::dlsym(RTLD_NEXT, "ucp_context_print_info"));
  if (ucxText.garblesDevices) {
    fputs("{\"resources\": [\"tcp/lo\"]}\n", stream);
    return;
  }
  real(context, stream);
  if (ucxText.addsRdmaDevice) fputs("#      resource 99 :  md 63 dev 99 flags -- rc_verbs/absent_0:1\n", stream);
}

extern "C" void ucp_ep_print_info(ucp_ep_h endpoint, FILE* stream) {
  static auto* const real = reinterpret_cast<decltype(&ucp_ep_print_info)>(::dlsym(RTLD_NEXT, "ucp_ep_print_info"));
  if (!ucxText.garblesEndpoints) return real(endpoint, stream);
  fputs("{\"lanes\": [\"tcp/lo\"]}\n", stream);
}
