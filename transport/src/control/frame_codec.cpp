#include "control/frame_codec.hpp"

#include <boost/endian/conversion.hpp>
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport {
namespace {

constexpr std::array<std::uint8_t, 8> kMagic{0x89, 'K', 'V', 'F', 'E', 'R', 'R', 'Y'};
constexpr std::uint8_t kVersion = 1;
constexpr std::size_t kPrefaceBytes = 12;
constexpr std::size_t kLengthBytes = 4;

constexpr std::size_t kHandshakeRead = 1_KiB;
constexpr std::size_t kFrameRead = 32_KiB;

/// OpenSSL's own buffer never shrinks, so it is given only this much at a time.
constexpr std::size_t kEncryptedAtOnce = 64_KiB;

}  // namespace

FrameCodec::FrameCodec(TlsContext const* tls, SecretPair pairing) : context_(tls), pairing_(pairing) {
  writePreface(PrefaceAnswer::Accepted);
}

std::span<std::uint8_t> FrameCodec::inputSpace() {
  wireIn_.shrink();
  plainIn_.shrink();
  return wireIn_.space(established_ ? kFrameRead : kHandshakeRead);
}

void FrameCodec::writePreface(PrefaceAnswer answer) {
  wireOut_.append(kMagic);
  wireOut_.append(std::array<std::uint8_t, 4>{kVersion, static_cast<std::uint8_t>(secretCount()),
                                              static_cast<std::uint8_t>(answer), 0});
}

bool FrameCodec::readPreface(bool full) {
  auto const preface = wireIn_.bytes();
  auto const fits = [&](std::span<std::uint8_t const> magic) {
    auto const known = std::min(preface.size(), magic.size());
    return std::ranges::equal(preface.first(known), magic.first(known));
  };
  if (!pairing_ && fits(DataPreface::kMagic)) {
    if (preface.size() >= sizeof(DataPreface)) {
      std::memcpy(static_cast<void*>(&dataPreface_.emplace()), preface.data(), sizeof(DataPreface));
    }
    return false;
  }
  if (!fits(kMagic)) fail(ErrorCode::Protocol, "the peer does not speak kvferry's control protocol");
  if (preface.size() < kPrefaceBytes) return false;

  peerSecrets_ = std::min<unsigned>(preface[9], TlsContext::kMaxSecrets);
  auto answer = pairing_ ? static_cast<PrefaceAnswer>(preface[10])
                : full   ? PrefaceAnswer::Busy
                         : PrefaceAnswer::Accepted;
  if ((peerSecrets_ == 0) != (secretCount() == 0)) answer = PrefaceAnswer::OneSidedSecret;
  if (preface[8] != kVersion) answer = PrefaceAnswer::UnknownVersion;
  wireIn_.consume(kPrefaceBytes);

  if (!pairing_) writePreface(answer);
  failUnlessAccepted(answer);
  return true;
}

void FrameCodec::failUnlessAccepted(PrefaceAnswer answer) const {
  switch (answer) {
    case PrefaceAnswer::Accepted:
      return;
    case PrefaceAnswer::Busy:
      fail(ErrorCode::Busy, "{} has reached its limit on connections", pairing_ ? "the peer" : "this node");
    case PrefaceAnswer::OneSidedSecret:
      fail(ErrorCode::Unauthenticated, "{}: give both the same KVFERRY_SECRET or KVFERRY_SECRET_FILE",
           secretCount() == 0 ? "the peer requires a secret and this node has none"
                              : "this node requires a secret and the peer has none");
    case PrefaceAnswer::UnknownVersion:
      fail(ErrorCode::Protocol, "the peer uses another version of the control channel's preface");
  }
  fail(ErrorCode::Protocol, "the peer refused the connection with the unknown code {}", static_cast<int>(answer));
}

void FrameCodec::handshake(bool full) {
  if (!greeted_) {
    if (!readPreface(full)) return;
    greeted_ = true;
    if (context_ != nullptr && pairing_) tls_.emplace(*context_, pairing_->ours, pairing_->theirs);
    if (context_ != nullptr && !pairing_) tls_.emplace(*context_);
  }
  if (tls_) {
    tls_->feed(wireIn_);
    if (!tls_->handshake()) return;
    // Other handshakes may have finished since the preface was answered.
    if (full && !pairing_) failUnlessAccepted(PrefaceAnswer::Busy);
    tls_->decrypt(plainIn_);
  }
  established_ = true;
}

std::shared_ptr<ChunkCipher const> FrameCodec::chunkCipher() const {
  KVFERRY_CHECK(established_);
  return tls_ ? std::make_shared<ChunkCipher const>(tls_->chunkSecret()) : nullptr;
}

std::optional<FrameCodec::SecretPair> FrameCodec::nextSecretPair() const {
  if (!tls_ || !pairing_) return std::nullopt;
  if (pairing_->theirs + 1 < peerSecrets_) return SecretPair{pairing_->ours, pairing_->theirs + 1};
  if (pairing_->ours + 1 < secretCount()) return SecretPair{pairing_->ours + 1, 0};
  return std::nullopt;
}

std::optional<std::span<std::uint8_t const>> FrameCodec::nextFrame() {
  KVFERRY_CHECK(established_);
  if (tls_ && !wireIn_.empty()) {
    tls_->feed(wireIn_);
    tls_->decrypt(plainIn_);
  }
  auto& input = tls_ ? plainIn_ : wireIn_;
  auto const bytes = input.bytes();
  if (bytes.size() < kLengthBytes) return std::nullopt;

  std::size_t const length = boost::endian::load_little_u32(bytes.data());
  if (length > ControlPlane::kMaxFrameBytes) {
    fail(ErrorCode::Protocol, "the peer announced a frame of {} bytes, and the limit is {}", length,
         formatBytes(ControlPlane::kMaxFrameBytes));
  }
  if (bytes.size() - kLengthBytes < length) return std::nullopt;
  input.consume(kLengthBytes + length);
  return bytes.subspan(kLengthBytes, length);
}

void FrameCodec::send(std::span<std::uint8_t const> frame) {
  KVFERRY_CHECK(established_);  // Or the frame would bypass TLS.
  auto& queue = tls_ ? plainOut_ : wireOut_;
  auto const space = queue.space(kLengthBytes + frame.size());
  boost::endian::store_little_u32(space.data(), static_cast<std::uint32_t>(frame.size()));
  std::ranges::copy(frame, space.begin() + kLengthBytes);
  queue.commit(kLengthBytes + frame.size());
}

std::span<std::uint8_t const> FrameCodec::output() {
  if (tls_ && wireOut_.empty()) {
    if (auto const count = std::min(plainOut_.size(), kEncryptedAtOnce)) {
      tls_->encrypt(plainOut_.bytes().first(count));
      plainOut_.consume(count);
      plainOut_.shrink();
    }
    tls_->drain(wireOut_);
  }
  return wireOut_.bytes();
}

void FrameCodec::sent(std::size_t count) {
  wireOut_.consume(count);
  wireOut_.shrink();
}

}  // namespace kvferry::detail::transport
