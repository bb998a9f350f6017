#pragma once

#include <gtest/gtest.h>

#include "kvferry/detail/cuda.hpp"

/// Tests that need a GPU have "Gpu" in their name and start with this.
#define KVFERRY_NEEDS_GPU() \
  if (::kvferry::detail::cuda::deviceCount() == 0) GTEST_SKIP() << ::kvferry::detail::cuda::whyUnavailable()
