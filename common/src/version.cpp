#include "kvferry/version.hpp"

namespace kvferry {

std::string_view version() noexcept { return KVFERRY_VERSION; }

}  // namespace kvferry
