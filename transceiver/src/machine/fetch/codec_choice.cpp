#include "machine/fetch/codec_choice.hpp"

#include <algorithm>
#include <utility>

namespace kvferry::detail::transceiver {
namespace {

constexpr Duration kShortestPhase = std::chrono::milliseconds(20);

/// Chunks that shrink less than this, over so many bytes, need no timing.
constexpr double kLeastRatio = 1.03;
constexpr Bytes kSampleBytes = 1_MiB;

constexpr double kGainToSwitch = 1.05;
constexpr double kChangeToRetry = 1.5;

/// Between trials. A trial at half the rate costs 3% at first, and under 1% later.
constexpr unsigned kPhasesAfterSwitch = 4;
constexpr unsigned kFewPhases = 16;
constexpr unsigned kMostPhases = 128;

}  // namespace

void CodecChoice::onAsked(Job const& job, TimePoint now) {
  account(now);
  inFlight_ += job.bytes;
  nextTag_ = job.tag + 1;
  phase_.mostInFlight = std::max(phase_.mostInFlight, inFlight_);
}

void CodecChoice::account(TimePoint now) {
  if (inFlight_ != 0 && earlier_ == 0) phase_.busy += now - accounted_;
  accounted_ = now;
}

void CodecChoice::onDone(Job const& job, TimePoint now) {
  account(now);
  inFlight_ -= job.bytes;
  if (job.tag < turnTag_) return void(earlier_ -= job.bytes);
  if (!adapts_ || !job.copied) return;

  if (job.encodedLimit) {
    sampled_ += job.bytes;
    sampledOnWire_ += job.chunkBytes();
  }
  if (sampled_ >= kSampleBytes) {
    auto const cells = static_cast<double>(std::exchange(sampled_, 0));
    if (cells < kLeastRatio * static_cast<double>(std::exchange(sampledOnWire_, 0))) {
      phasesToTrial_ = std::clamp(4 * phasesToTrial_, kFewPhases, kMostPhases);
      triedRate_ = rate_ = 0;
      return turn(/*isTrial=*/false);
    }
  }

  if (earlier_ == 0) phase_.bytes += job.bytes;
  // Chunks arrive in bursts of up to a window, which a shorter phase would mistake for a rate.
  if (phase_.busy < kShortestPhase || phase_.bytes < 2 * phase_.mostInFlight) return;
  auto const ended = std::exchange(phase_, {.mostInFlight = inFlight_});
  endPhase(static_cast<double>(ended.bytes) / static_cast<double>(ended.busy.count()));
}

void CodecChoice::endPhase(double rate) {
  if (!isTrial_) {
    rate_ = rate_ == 0 ? rate : (rate_ + rate) / 2;
    if (triedRate_ == 0) triedRate_ = rate_;
    bool const hasChanged = std::max(rate_ / triedRate_, triedRate_ / rate_) > kChangeToRetry;
    if (++phases_ >= (hasChanged ? std::min(phasesToTrial_, kFewPhases) : phasesToTrial_)) turn(/*isTrial=*/true);
  } else if (rate > rate_ * kGainToSwitch) {
    isTrial_ = false;
    triedRate_ = rate_ = rate;
    phasesToTrial_ = kPhasesAfterSwitch;
  } else {
    triedRate_ = rate_;
    phasesToTrial_ = std::clamp(4 * phasesToTrial_, kFewPhases, kMostPhases);
    turn(/*isTrial=*/false);
  }
}

void CodecChoice::turn(bool isTrial) {
  encodes_ = !encodes_;
  isTrial_ = isTrial;
  earlier_ = inFlight_;
  turnTag_ = nextTag_;
  phase_ = {.mostInFlight = inFlight_};
  phases_ = 0;
  sampled_ = sampledOnWire_ = 0;
}

}  // namespace kvferry::detail::transceiver
