#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <functional>
#include <future>
#include <unordered_map>

#include "identity/entries.hpp"
#include "identity/weights.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "spec/json.hpp"

namespace kvferry::detail::kvcache {
namespace {

// These three define the "weights" entry, which peers of other releases compare: they cannot change.
constexpr Bytes kSampleBytes = 1_KiB;
constexpr std::size_t kMostSamplesOfTensor = 32;
constexpr std::size_t kSamplesOfKind = 2048;

constexpr Bytes kMaxHeaderBytes = 100'000'000;  ///< The format's own limit.
constexpr Bytes kMaxBytesOfAllHeaders = 256_MiB;

/// The threads mostly wait for a disk or a file server, so there are more of them than cores.
constexpr std::size_t kReadingThreads = 32;
constexpr std::size_t kTensorsOfBatch = 32;

class TensorFile {
 public:
  /// O_NONBLOCK, so that a FIFO is refused and not waited for.
  explicit TensorFile(std::filesystem::path const& path)
      : name_(printable(path.filename().native())), file_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status{};
    if (!file_ || ::fstat(file_.get(), &status) != 0) failSystem("cannot open " + name_);
    if (!S_ISREG(status.st_mode)) reject("it is not a regular file");
    size_ = static_cast<Bytes>(status.st_size);
    ::posix_fadvise(file_.get(), 0, 0, POSIX_FADV_RANDOM);
  }

  std::string const& name() const { return name_; }
  Bytes size() const { return size_; }

  std::string read(Bytes offset, Bytes bytes) const {
    std::string data(bytes, '\0');
    for (Bytes done = 0; done < bytes;) {
      auto const count = ::pread(file_.get(), data.data() + done, bytes - done, static_cast<off_t>(offset + done));
      if (count == 0) reject("it is cut short");
      if (count > 0) done += static_cast<Bytes>(count);
      if (count < 0 && errno != EINTR) failSystem("cannot read " + name_);
    }
    return data;
  }

  [[noreturn]] void reject(std::string_view reason) const { fail(ErrorCode::InvalidArgument, "{}: {}", name_, reason); }

 private:
  std::string name_;
  FileDescriptor file_;
  Bytes size_ = 0;
};

struct StoredTensor {
  std::string name;
  std::string typeAndShape;
  Bytes offset = 0;  ///< In its file.
  Bytes bytes = 0;
};

/// Calls `work` for each index below `count`, and rethrows a failure once all calls have ended.
void forEachInParallel(std::size_t count, std::function<void(std::size_t)> const& work) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min(count, kReadingThreads)) {
    workers.push_back(std::async(std::launch::async, [&] {
      for (auto index = next++; index < count; index = next++) work(index);
    }));
  }
  for (auto& worker : workers) worker.get();
}

Bytes readHeaderSize(TensorFile const& file) {
  static_assert(std::endian::native == std::endian::little);
  auto const start = file.read(0, sizeof(Bytes));
  if (start == "version ") file.reject("it is a Git LFS pointer, not the weights");
  Bytes size = 0;
  std::memcpy(&size, start.data(), sizeof size);
  if (size > kMaxHeaderBytes) file.reject("it is not a safetensors file");
  if (size > file.size() - sizeof size) file.reject("it is cut short");
  return size;
}

std::vector<StoredTensor> readHeader(TensorFile const& file, std::atomic<Bytes>& bytesOfAllHeaders) {
  auto const size = readHeaderSize(file);
  if ((bytesOfAllHeaders += size) > kMaxBytesOfAllHeaders) {
    file.reject("the checkpoint's headers take more than " + formatBytes(kMaxBytesOfAllHeaders));
  }
  auto const header = parseJsonObject(file.read(sizeof size, size), "the header of " + file.name(), kMaxHeaderBytes);
  auto const dataStart = sizeof size + size;
  std::vector<StoredTensor> tensors;
  for (auto const& [name, tensor] : header.get_ref<nlohmann::json::object_t const&>()) {
    if (name == "__metadata__") continue;
    auto const& type = settingOf(tensor, {"dtype"});
    auto const& shape = settingOf(tensor, {"shape"});
    auto const& range = settingOf(tensor, {"data_offsets"});
    if (!type.is_string() || !shape.is_array() || !range.is_array() || range.size() != 2 ||
        !std::ranges::all_of(range, &nlohmann::json::is_number_unsigned) ||
        range[0].get<Bytes>() > range[1].get<Bytes>()) {
      file.reject(fmt::format("its header's entry for '{}' is malformed", printable(name)));
    }
    auto const [begin, end] = range.get<std::pair<Bytes, Bytes>>();
    if (end > file.size() - dataStart)
      file.reject(fmt::format("it is cut short before the end of '{}'", printable(name)));
    tensors.push_back({name, type.get<std::string>() + shape.dump(), dataStart + begin, end - begin});
  }
  std::ranges::sort(tensors, {}, &StoredTensor::offset);
  return tensors;
}

/// Tensors whose names differ only in their numbers are of one kind, and share kSamplesOfKind. So the few fused
/// projections are sampled all along, and each of 20,000 experts costs one read.
std::string kindOfTensor(std::string name) {
  std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
  return name;
}

/// Takes the middle of each of `samples` equal parts, or all of a small tensor.
Sha256::Value digestTensor(TensorFile const& file, StoredTensor const& tensor, std::size_t samples) {
  Sha256 hash;
  hash.add(tensor.typeAndShape);
  if (tensor.bytes <= samples * kSampleBytes) return hash.add(file.read(tensor.offset, tensor.bytes)).finish();
  auto const part = tensor.bytes / samples;
  for (std::size_t i = 0; i < samples; ++i) {
    hash.add(file.read(tensor.offset + i * part + (part - kSampleBytes) / 2, kSampleBytes));
  }
  return hash.finish();
}

}  // namespace

std::vector<TensorSample> sampleSafetensors(std::vector<std::filesystem::path> const& files) {
  std::vector<std::vector<StoredTensor>> headers(files.size());
  std::atomic<Bytes> bytesOfAllHeaders = 0;
  forEachInParallel(files.size(),
                    [&](std::size_t i) { headers[i] = readHeader(TensorFile(files[i]), bytesOfAllHeaders); });

  struct Batch {
    std::size_t file;
    std::span<StoredTensor const> tensors;
    std::size_t firstSample;
  };
  std::vector<Batch> batches;
  std::unordered_map<std::string, std::size_t> tensorsOfKind;
  std::size_t total = 0;
  for (std::size_t file = 0; file < files.size(); ++file) {
    for (auto const& tensor : headers[file]) ++tensorsOfKind[kindOfTensor(tensor.name)];
    for (std::span<StoredTensor const> rest = headers[file]; !rest.empty();) {
      auto const count = std::min(rest.size(), kTensorsOfBatch);
      batches.push_back({file, rest.first(count), total});
      rest = rest.subspan(count);
      total += count;
    }
  }

  std::vector<TensorSample> samples(total);
  forEachInParallel(batches.size(), [&](std::size_t i) {
    TensorFile const file(files[batches[i].file]);
    auto next = batches[i].firstSample;
    for (auto const& tensor : batches[i].tensors) {
      auto const share = kSamplesOfKind / tensorsOfKind.at(kindOfTensor(tensor.name));
      samples[next++] = {tensor.name,
                         digestTensor(file, tensor, std::clamp<std::size_t>(share, 1, kMostSamplesOfTensor))};
    }
  });
  std::ranges::sort(samples);
  return samples;
}

}  // namespace kvferry::detail::kvcache
