// The GPU's pipeline on emulated devices, whose "GPU memory" is the host's.

#include "runtime/gpu_pipeline.hpp"

#include "kvcache/plan/emulated_gpu.hpp"
#include "kvferry/detail/codec.hpp"
#include "support/nodes.hpp"
#include "support/values.hpp"

namespace kvferry::test {
namespace {

using detail::Copier;
using detail::transceiver::BlockAccess;
using detail::transceiver::GpuPipeline;
using detail::transceiver::Job;
using detail::transceiver::Work;

/// A node whose cache is said to be on a GPU, with one request of 16 layers and 1 MiB a block.
class EmulatedNode {
 public:
  static constexpr Bytes kSlot = 160_KiB;
  static constexpr Tokens kTokens = 48;

  /// Counts what it is asked, and never launches while `isStuck`.
  struct Watched final : Copier {
    Watched(EmulatedNode& node, std::unique_ptr<Copier> copier) : node(node), copier(std::move(copier)) {}
    bool hasRoom() override { return !node.isStuck && copier->hasRoom(); }
    void add(detail::Copy const& copy, std::uint64_t cookie, unsigned maxSms) override {
      ++(maxSms == 0 ? node.wideCopies : node.narrowCopies);
      copier->add(copy, cookie, maxSms);
    }
    void flush() override {
      auto const before = copier->launches();
      copier->flush();
      node.launches += copier->launches() - before;
    }
    std::optional<Done> poll() override { return copier->poll(); }

    EmulatedNode& node;
    std::unique_ptr<Copier> copier;
  };

  explicit EmulatedNode(TransferKind kind, std::size_t buffers = 64, MemoryOrder order = MemoryOrder::HeadMajor)
      : pool(CacheSpec::attention(16, 8, 128, KvDtype::Bf16),
             {.blocks = 4, .order = order, .seed = kind == TransferKind::Offer ? 1U : 2U}),
        access(std::make_shared<BlockAccess>("id", kind, pool.allocate(kTokens), TimePoint())),
        layout_(pool.layout()),
        buffers_(buffers, std::vector<std::byte>(kSlot)) {
    layout_.memory = Memory::cuda(0);
    tuning.chunkBytes = kSlot;
    tuning.batchBytes = 1_MiB;
    for (std::size_t id = 0; id < buffers; ++id) free.push_back(id);
  }

  void start() {
    GpuPipeline::Devices devices{[this](Copier::Tables) {
                                   return std::make_unique<Watched>(
                                       *this, makeEmulatedGpuCopier(64_KiB, std::exchange(refusedLaunch, 0)));
                                 },
                                 [this] { return makeEmulatedCopyEngine(mostRows); }, detail::EngineCalls::Pitched,
                                 [this](Direction) -> std::optional<GpuPipeline::Buffer> {
                                   if (free.empty()) return std::nullopt;
                                   auto const id = free.back();
                                   free.pop_back();
                                   return {{id, buffers_[id].data()}};
                                 },
                                 [this](std::uint32_t id) { free.push_back(id); }};
    pipeline.emplace(std::move(devices), context_, results);
  }

  /// Steps, at one instant, until it is idle.
  std::vector<Work> finish() {
    for (int turn = 0; turn < 100'000 && !pipeline->isIdle(); ++turn) pipeline->step(now);
    EXPECT_TRUE(pipeline->isIdle());
    EXPECT_EQ(free.size(), buffers_.size());
    return std::exchange(results.finished, {});
  }

  /// The request in pieces of at most `bytes`, as jobs with no stages yet.
  std::vector<Job> pieces(Bytes bytes, Tokens upTo = kTokens) const {
    detail::Cutter cutter(layout_, kTokens, detail::heldBoxes(layout_, access->blocks));
    std::vector<Job> jobs;
    for (Job job{.kind = access->kind, .access = access};
         (job.bytes = cutter.next(bytes, std::vector(16, upTo), job.boxes)) != 0; ++job.tag) {
      jobs.push_back(job);
    }
    return jobs;
  }

  TestPool pool;
  std::shared_ptr<BlockAccess> access;
  detail::transceiver::Tuning tuning = detail::transceiver::Tuning::choose(pool.layout().spec, Memory::cuda(0), {});
  std::vector<std::uint32_t> free;
  GpuPipeline::Results results;
  TimePoint now{1h};
  bool isStuck = false;
  std::uint64_t refusedLaunch = 0;
  std::uint32_t mostRows = ~0U;
  std::uint64_t launches = 0;
  unsigned wideCopies = 0;
  unsigned narrowCopies = 0;

 private:
  Layout layout_;
  std::vector<std::vector<std::byte>> buffers_;
  detail::transceiver::Recorder recorder_{0};
  detail::transceiver::WorkContext context_{layout_, tuning, recorder_};

 public:
  std::optional<GpuPipeline> pipeline;
};

class Pipeline : public testing::Test {
 protected:
  /// Adds the sender's chunks, each with a slot on the host.
  std::size_t addChunks(EmulatedNode& sender, bool encodes) {
    auto jobs = sender.pieces(96_KiB);
    for (auto& job : jobs) {
      job.stages = detail::transceiver::kSendingStages;
      job.slot = 0;
      job.checksum = encodes;
      if (encodes) job.encodedLimit = detail::EncodedShape::of(sender.pool.layout().spec, job.boxes).mostBytes();
      auto& slot = slots_.emplace_back(EmulatedNode::kSlot);
      sender.pipeline->add({std::move(job), {slot.data(), slot.size()}});
    }
    return jobs.size();
  }

  /// Returns the bytes on the wire.
  Bytes stage(EmulatedNode& sender, EmulatedNode& receiver, bool encodes) {
    writeCells(sender.pool, sender.access->blocks, cells_);
    sender.start();
    receiver.start();
    auto const count = addChunks(sender, encodes);
    std::uint64_t tag = 0;
    std::uint64_t checksum = 0;
    Bytes onWire = 0;
    for (auto& work : sender.finish()) {
      auto& job = work.job;
      EXPECT_EQ(job.tag, tag++);
      EXPECT_EQ(job.stage(), detail::transceiver::JobStage::Send);
      onWire += job.wireBytes;
      checksum += std::exchange(job.copied, std::nullopt).value();
      job.kind = TransferKind::Fetch;
      job.access = receiver.access;
      job.stages = std::span(detail::transceiver::kReceivingStages).last(1);
      receiver.pipeline->add(std::move(work));
    }
    EXPECT_EQ(tag, count);
    for (auto const& work : receiver.finish()) checksum -= work.job.copied.value();
    EXPECT_EQ(checksum, 0U);
    EXPECT_TRUE(readCells(receiver.pool, receiver.access->blocks) == cells_);
    EXPECT_TRUE(receiver.pool.isPoisonOutside({receiver.access->blocks}));
    return onWire;
  }

  /// Reads the first block of a pool on the host directly.
  static void readBlock(EmulatedNode& receiver, MemoryOrder order, Bytes pieceBytes) {
    TestPool host(receiver.pool.layout().spec, {.blocks = 4, .order = order});
    auto const blocks = std::make_shared<Blocks const>(host.allocate(EmulatedNode::kTokens));
    host.fill(*blocks, 7);
    auto const mapping = std::make_shared<detail::transceiver::Mapping const>(
        detail::transceiver::Mapping{.layout = host.layout(), .link = Link::SharedMemory, .maxSms = 8});
    receiver.start();
    for (auto& job : receiver.pieces(pieceBytes, 16)) {
      job.stages = detail::transceiver::kDirectStages;
      job.mapping = mapping;
      job.sourceBlocks = blocks;
      receiver.pipeline->add({std::move(job)});
    }
    for (auto const& work : receiver.finish()) EXPECT_TRUE(work.job.copied);
    EXPECT_TRUE(receiver.pool.holdsOnly(receiver.access->blocks, 7, {.below = 16}));
  }

  std::deque<std::vector<std::byte>> slots_;
  std::vector<std::byte> const cells_ = normalValues(3_MiB, "bf16", 1);
};

TEST_F(Pipeline, PacksAndUnpacksManyChunksInFewWideLaunches) {
  for (bool const encodes : {false, true}) {
    EmulatedNode sender(TransferKind::Offer);
    EmulatedNode receiver(TransferKind::Fetch);
    auto const onWire = stage(sender, receiver, encodes);
    EXPECT_TRUE(encodes ? onWire < 2_MiB + 200_KiB : onWire == 3_MiB) << onWire;
    EXPECT_EQ(sender.launches, 3U);
    EXPECT_EQ(sender.wideCopies + receiver.wideCopies, 64U);
    EXPECT_EQ(sender.narrowCopies + receiver.narrowCopies, 0U);
  }
}

TEST_F(Pipeline, WaitsForItsOwnBuffersAndDoesWithoutOthers) {
  EmulatedNode sender(TransferKind::Offer, 2);
  EmulatedNode receiver(TransferKind::Fetch, 0);
  stage(sender, receiver, /*encodes=*/true);
  EXPECT_EQ(sender.narrowCopies, 0U);
  EXPECT_EQ(receiver.wideCopies, 0U);
}

TEST_F(Pipeline, LetsABatchFillUnlessItHasATransfersEnd) {
  EmulatedNode sender(TransferKind::Offer);
  sender.start();
  auto jobs = sender.pieces(96_KiB);
  auto const launchesAfter = [&](std::size_t chunks, Duration later, Bytes left = 1_GiB) {
    for (; chunks > 0; --chunks, jobs.pop_back()) {
      auto job = jobs.back();
      job.stages = detail::transceiver::kSendingStages;
      job.slot = 0;
      job.left = left;
      sender.pipeline->add({job, {slots_.emplace_back(EmulatedNode::kSlot).data(), EmulatedNode::kSlot}});
    }
    sender.pipeline->step(sender.now += later);
    return sender.launches;
  };
  EXPECT_EQ(launchesAfter(1, 0us), 1U);
  EXPECT_EQ(launchesAfter(2, 100us), 1U);
  EXPECT_EQ(launchesAfter(0, 899us), 1U);
  EXPECT_EQ(launchesAfter(0, 1us), 2U);
  EXPECT_EQ(launchesAfter(11, 1us), 3U);
  EXPECT_TRUE(sender.pipeline->isUrgent()) << "its slots hold little";
  sender.tuning.hostSlots.preallocated = 1000;
  EXPECT_FALSE(sender.pipeline->isUrgent());
  EXPECT_EQ(launchesAfter(1, 1us, 96_KiB), 4U);
  EXPECT_TRUE(sender.pipeline->isUrgent());
  EXPECT_EQ(sender.finish().size(), 15U);
}

TEST_F(Pipeline, DeclinesWhatItHadNotLaunchedWhenTheTransferEnded) {
  EmulatedNode sender(TransferKind::Offer);
  sender.start();
  auto const count = addChunks(sender, /*encodes=*/false);
  sender.pipeline->step(sender.now);
  sender.access->close();
  EXPECT_FALSE(sender.access->isQuiet());
  auto const finished = sender.finish();
  EXPECT_TRUE(sender.access->isQuiet() && sender.results.madeQuiet);
  ASSERT_EQ(finished.size(), count);
  for (std::size_t i = 0; i < count; ++i) EXPECT_EQ(finished[i].job.wireBytes, i < 11 ? 96_KiB : 0) << i;
}

TEST_F(Pipeline, FailsTheChunksOfALaunchThatIsRefusedAndGoesOn) {
  EmulatedNode sender(TransferKind::Offer, 0);
  sender.refusedLaunch = 1;
  sender.start();
  addChunks(sender, /*encodes=*/false);
  for (auto const& work : sender.finish()) {
    EXPECT_TRUE(work.job.copyError && work.job.wireBytes == 0 &&
                work.job.stage() == detail::transceiver::JobStage::Send);
  }
  addChunks(sender, /*encodes=*/false);
  for (auto const& work : sender.finish()) EXPECT_TRUE(work.job.copied);
  sender.access->close();
  EXPECT_TRUE(sender.access->isQuiet());
}

TEST_F(Pipeline, LetsACallerLaunchADirectCopyButLeavesItsFailureToTheWorker) {
  EmulatedNode sender(TransferKind::Offer);
  EmulatedNode receiver(TransferKind::Fetch);
  sender.pool.fill(sender.access->blocks, 7);
  receiver.refusedLaunch = 1;
  receiver.start();
  auto job = receiver.pieces(1_GiB).at(0);
  job.stages = detail::transceiver::kDirectStages;
  job.mapping = std::make_shared<detail::transceiver::Mapping const>(
      detail::transceiver::Mapping{sender.pool.layout(), Link::CudaIpc});
  job.sourceBlocks = std::make_shared<Blocks const>(sender.access->blocks);
  auto const endsBriefly = [&] {
    receiver.pipeline->add({job});
    for (int turn = 0; turn < 20; ++turn) receiver.pipeline->stepBriefly();
    return receiver.pipeline->isIdle();
  };
  EXPECT_FALSE(endsBriefly());
  EXPECT_TRUE(receiver.finish().at(0).job.copyError);
  EXPECT_FALSE(endsBriefly()) << "a caller made a new copier";
  EXPECT_TRUE(receiver.finish().at(0).job.copied);
  receiver.pool.poison(receiver.access->blocks);
  EXPECT_TRUE(endsBriefly());
  EXPECT_TRUE(receiver.pool.holdsOnly(receiver.access->blocks, 7));
}

TEST_F(Pipeline, LetsGoOfTheBlocksWhenItIsDestroyed) {
  EmulatedNode sender(TransferKind::Offer);
  sender.start();
  addChunks(sender, /*encodes=*/false);
  sender.pipeline->step(sender.now);
  sender.access->close();
  sender.pipeline.reset();
  EXPECT_TRUE(sender.access->isQuiet());
}

TEST_F(Pipeline, ReadsAHostsPoolWithNoKernelIfBothLieAlike) {
  EmulatedNode receiver(TransferKind::Fetch);
  receiver.isStuck = true;
  readBlock(receiver, MemoryOrder::LayersInBlock, 1_MiB);
  EXPECT_EQ(receiver.launches, 0U);
}

TEST_F(Pipeline, ReadsAHostsPoolThroughABufferIfOnlyThatSideCanBePitched) {
  EmulatedNode receiver(TransferKind::Fetch);
  readBlock(receiver, MemoryOrder::TokenMajor, 128_KiB);
  EXPECT_EQ(std::pair(receiver.wideCopies, receiver.narrowCopies), std::pair(8U, 0U));
}

TEST_F(Pipeline, ReadsAHostsPoolOnFewSmsIfNothingCanBePitched) {
  EmulatedNode other(TransferKind::Fetch);
  readBlock(other, MemoryOrder::PartsInCell, 128_KiB);
  EXPECT_EQ(std::pair(other.wideCopies, other.narrowCopies), std::pair(0U, 8U));

  EmulatedNode refused(TransferKind::Fetch, 64, MemoryOrder::TokenMajor);
  refused.mostRows = 1;
  readBlock(refused, MemoryOrder::TokenMajor, 128_KiB);
  EXPECT_EQ(std::pair(refused.wideCopies, refused.narrowCopies), std::pair(0U, 8U));
}

}  // namespace
}  // namespace kvferry::test
