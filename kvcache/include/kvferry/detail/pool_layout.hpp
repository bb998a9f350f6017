#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "kvferry/detail/sharing.hpp"
#include "kvferry/layout.hpp"

namespace kvferry::detail {

/// The bytes that each region spans, for each group in turn.
std::vector<Extent> extentsOf(Layout const& layout);

/// Exports a layout's memory, with its spec, topology and strides in the manifest. Throws as Export::create does.
std::unique_ptr<Export> exportLayout(Layout const& layout);

struct ImportedLayout {
  Layout layout;  ///< At this process's addresses, validated, and inside the mapping, which `owner` holds.
  bool onAnotherGpu = false;
};

/// Throws as Import::open does.
ImportedLayout importLayout(std::string_view reference, Import::Options const& options);

}  // namespace kvferry::detail
