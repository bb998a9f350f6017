// Fails each allocation of kvferry's own threads in turn. Nothing may hang, lose an outcome or succeed wrongly.

#include <sys/prctl.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

#include "kvferry/detail/log.hpp"
#include "support/nodes.hpp"

namespace {

/// The allocation that fails is the one that takes this to 0.
std::atomic<long> countdown = -1;

bool failsNow() {
  if (countdown <= 0) return false;
  std::array<char, 16> thread{};
  ::prctl(PR_GET_NAME, thread.data());
  return std::string_view(thread.data()).starts_with("kvferry-") && --countdown == 0;
}

}  // namespace

void* operator new(std::size_t size) {
  void* const memory = failsNow() ? nullptr : std::malloc(std::max<std::size_t>(size, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(std::size_t size, std::nothrow_t const& /*tag*/) noexcept {
  return std::malloc(std::max<std::size_t>(size, 1));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

namespace kvferry::test {
namespace {

class OutOfMemory : public testing::TestWithParam<Path> {};

TEST_P(OutOfMemory, EndsEveryTransferOnceAndCloseReturns) {
  detail::setLogLevel(detail::LogLevel::Off);
  auto options = smallOptions(GetParam());
  options.lanes = 1;
  options.stagingBytes = 64_KiB;
  std::size_t faults = 0;
  for (long allocation = 1;; ++allocation) {
    SCOPED_TRACE(allocation);
    TestNode context(smallSpec(), {.blocks = 4}, options);
    TestNode generation(smallSpec(), {.blocks = 4}, options);
    generation.node.probe(context.node.descriptor().address, kPatience);
    auto source = context.filled(20, 1);
    auto const pin = std::weak_ptr(source.pin = std::make_shared<BlockPin>());
    auto const destination = generation.pool.allocate(20);

    countdown = allocation;
    auto const offer = context.node.offer("id", std::move(source), {.after = After::condition([] { return true; })});
    auto const outcome = outcomeOf(generation.node.fetch(offer.ticket(), destination));
    offer.cancel();
    ASSERT_TRUE(offer.wait(kPatience));
    bool const reached = countdown.exchange(-1) <= 0;

    EXPECT_TRUE(pin.expired());
    EXPECT_TRUE(outcome.ok() ? generation.pool.holdsOnly(destination, 1) : testing::AssertionResult(reached));
    if (!outcome.ok() && outcome.error->code() == ErrorCode::Internal) {
      ASSERT_TRUE(isError(*outcome.error, ErrorCode::Internal, {"bad_alloc"}));
    }
    for (auto* each : {&context, &generation}) {
      if (each->node.fault()) {
        ++faults;
        EXPECT_TRUE(throws(ErrorCode::Internal, {"bad_alloc"}, [&] { each->node.offer("later", destination); }));
      }
      each->node.close();
      EXPECT_TRUE(each->node.poll().empty()) << "a second outcome";
    }
    if (!reached) break;
  }
  EXPECT_GT(faults, 20U);
}

INSTANTIATE_TEST_SUITE_P(, OutOfMemory, testing::Values(Path::Direct, Path::UcxTcp),
                         [](auto const& info) { return info.param == Path::Direct ? "Direct" : "UcxTcp"; });

}  // namespace
}  // namespace kvferry::test
