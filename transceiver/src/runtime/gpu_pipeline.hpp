#pragma once

#include <array>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "kvferry/detail/copy_engine.hpp"
#include "runtime/work.hpp"

namespace kvferry::detail::transceiver {

/// Makes a node's copies on one GPU, in the way that takes least from an engine. It has no thread: step() does what can
/// be done now.
///
/// An engine's kernels fill every SM. One of ours starts only when one of them ends, and holds up the next for as long
/// as it runs. So, by preference:
///
///   - a copy that crosses PCIe is pitched, and needs only a copy engine;
///   - a chunk joins a batch, one wide launch between the pool and GPU buffers, and a copy engine moves it from or to
///     its slot. Each batch has a stream of its own, so that all that are waiting run in the engine's next gap;
///   - what is left queues for one stream, and takes few SMs if it crosses PCIe.
class GpuPipeline {
 public:
  /// GPU memory of a slot's size, for a chunk on its way between the pool and the host.
  struct Buffer {
    SlotId id = 0;
    std::byte* data = nullptr;
  };

  struct Devices {
    std::function<std::unique_ptr<Copier>(Copier::Tables)> makeCopier;
    std::function<std::unique_ptr<CopyEngine>()> makeEngine;

    EngineCalls engineCalls = EngineCalls::Pitched;

    /// Empty with no staging on this GPU. Then there are no batches either.
    std::function<std::optional<Buffer>(Direction)> takeBuffer;
    std::function<void(SlotId)> returnBuffer;
  };

  /// What steps have come to. Chunks to send are in the order in which they were added.
  struct Results {
    std::vector<Work> finished;  ///< Their copies are behind them, or have failed.
    bool madeQuiet = false;
  };

  /// Allocates the copiers' tables.
  GpuPipeline(Devices devices, WorkContext const& context, Results& results);
  GpuPipeline(GpuPipeline const&) = delete;

  /// Waits for the GPU, and lets go of all blocks.
  ~GpuPipeline();

  /// A job at a stage that copies, or a probe, which only keeps its place among the chunks to send.
  void add(Work work);

  /// Returns whether anything happened. It can wait for the GPU only if a copy needs more tables than a copier has.
  bool step(TimePoint now);

  /// The part of that for a caller's thread, which never waits: the launches of direct copies between GPUs, and their
  /// ends.
  void stepBriefly();

  bool isIdle() const { return items_.empty(); }

  /// Whether a transfer would lose by a step that comes late. One with many chunks yet to pass through the host would
  /// not.
  bool isUrgent() const;

 private:
  /// Which way a copy crosses PCIe, if it does.
  enum class Crossing { Up, Down, None };

  struct Item : Work {
    Crossing crossing = Crossing::None;
    std::optional<Buffer> onGpu;
    std::vector<PitchedCopy> moves;
    bool refused = false;  ///< The driver would not make its moves.
    bool entered = false;  ///< It is inside its BlockAccess.
    bool done = false;
    TimePoint since;
    std::list<Item>::iterator self;
  };

  /// A copier or a copy engine, and its items in the order that they will finish. It is null after a failure.
  template <class Device>
  struct Stream {
    std::unique_ptr<Device> device;
    std::deque<Item*> running;
  };

  struct Engines {
    std::deque<Item*> waiting;
    std::vector<Stream<CopyEngine>> streams;
  };

  Crossing crossingOf(Work const& work) const;
  bool routeWaiting();
  bool route(Item& item);
  bool routeThroughBuffer(Item& item);
  Copy kernelCopyOf(Item const& item) const;
  void queueMoves(Item& item, std::vector<PitchedCopy> moves);

  bool launchBatch(TimePoint now);
  bool launchQueued();
  void launch(Stream<Copier>& stream, Copier::Tables tables, std::deque<Item*>& items, Bytes most, bool isBatch);
  bool isBrief(Item const& item) const;
  unsigned smsFor(Item const& item) const;
  bool collect(Stream<Copier>& stream);
  bool startMoves(Engines& engines);
  bool collect(Stream<CopyEngine>& stream);
  void onMoved(Item& item);

  template <class Device>
  void failAll(Stream<Device>& stream, Error const& error);
  bool enter(Item& item);
  void leave(Item& item);
  void returnBuffer(Item& item);
  void end(Item& item, std::optional<Error> const& error = std::nullopt);
  void release(Item& item);

  Devices const devices_;
  WorkContext const& context_;
  Results& results_;
  bool isBrief_ = false;             ///< Within stepBriefly().
  std::optional<Error> queueError_;  ///< Met there, and left for step(), since replacing a copier waits for the GPU.
  bool pitches_ = true;              ///< Until the driver has refused a copy between two pools or with a chunk.
  std::size_t buffersHeld_ = 0;

  std::list<Item> items_;
  std::deque<Item*> waiting_;  ///< Not yet routed.
  std::deque<Item*> toSend_;   ///< A receiver may have a slot only for the oldest chunk, so these leave in order.

  std::deque<Item*> toBatch_;
  std::vector<Stream<Copier>> batches_;
  TimePoint lastBatch_;

  std::deque<Item*> toQueue_;
  Stream<Copier> queue_;

  std::array<Engines, 2> engines_;  ///< By Crossing.
};

}  // namespace kvferry::detail::transceiver
