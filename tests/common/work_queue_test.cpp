#include "kvferry/detail/work_queue.hpp"

#include <future>
#include <vector>

#include "kvferry/detail/check.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

TEST(WorkQueue, RunsTasksInOrderAndReportsWhatTheyThrow) {
  std::vector<int> seen;
  std::promise<void> started;
  detail::WorkQueue queue("test", [&](std::exception_ptr const&) { seen.push_back(-1); });
  EXPECT_TRUE(queue.isIdle());
  queue.post([&] { started.get_future().wait(); });
  queue.post([&] { seen.push_back(1); });
  queue.post([] { throw std::bad_alloc(); });
  queue.post([&] { queue.post([&] { seen.push_back(2); }); });
  EXPECT_FALSE(queue.isIdle());
  started.set_value();
  queue.close();
  EXPECT_FALSE(queue.post([&] { seen.push_back(3); }));
  EXPECT_EQ(seen, (std::vector{1, -1, 2}));
}

TEST(Check, ThrowsInternalAndNamesTheInvariant) {
  int const slots = 2;
  KVFERRY_CHECK(slots == 2);
  EXPECT_TRUE(throws(ErrorCode::Internal, {"slots == 3", "work_queue_test.cpp"}, [&] { KVFERRY_CHECK(slots == 3); }));
}

}  // namespace
}  // namespace kvferry::test
