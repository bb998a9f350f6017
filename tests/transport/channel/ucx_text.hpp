#pragma once

namespace kvferry::test {

/// This program stands in for UCX's two print functions, and can change what they write. Set before a transport starts.
struct UcxText {
  bool addsRdmaDevice = false;
  bool garblesDevices = false;
  bool garblesEndpoints = false;
};

inline UcxText ucxText;

}  // namespace kvferry::test
