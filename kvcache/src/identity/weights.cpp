#include "identity/weights.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <set>

#include "identity/entries.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/detail/text_file.hpp"
#include "spec/json.hpp"

namespace kvferry::detail::kvcache {
namespace {

namespace fs = std::filesystem;

constexpr Bytes kMaxIndexBytes = 128_MiB;
constexpr std::string_view kSafetensors = ".safetensors";

// One folder may hold all three, each under its own names for the tensors.
constexpr std::string_view kHuggingFaceStem = "model";
constexpr std::string_view kMistralStem = "consolidated";
constexpr std::string_view kAdapterStem = "adapter_model";

std::string_view stemOfCheckpoint(std::string_view file) {
  for (auto const stem : {kMistralStem, kAdapterStem}) {
    if (file.starts_with(stem)) return stem;
  }
  return kHuggingFaceStem;
}

std::set<std::string> listFiles(fs::path const& folder, auto const& isWanted) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    auto name = entry->path().filename().native();
    // vLLM's "model-rank-0-part-0" files depend on TP, and macOS leaves hidden "._" files beside copies.
    if (!name.starts_with("model-rank-") && !name.starts_with('.') && isWanted(name)) names.insert(std::move(name));
  }
  if (error) failSystem("cannot list the folder", error.value());
  return names;
}

std::set<std::string> readShardIndex(fs::path const& path) {
  auto const what = path.filename().native();
  auto const index = parseJsonObject(readTextFile(path, kMaxIndexBytes), what, kMaxIndexBytes);
  std::set<std::string> names;
  for (auto const& file : settingOf(index, {"weight_map"})) {
    if (!file.is_string()) fail(ErrorCode::InvalidArgument, "{}: its weight_map must hold file names", what);
    names.insert(file.get<std::string>());
  }
  for (fs::path const name : names) {
    if (name.is_absolute() || std::ranges::count(name, fs::path("..")) > 0) {
      fail(ErrorCode::InvalidArgument, "{} names '{}', which is outside the folder", what, printable(name.native()));
    }
  }
  return names;
}

/// With no index, only names such as "model-00001-of-00004" tell that a download is unfinished.
void requireAllShards(std::set<std::string> const& names) {
  std::map<std::string, std::size_t> present;
  for (auto const& name : names) {
    if (auto const of = name.rfind("-of-"); of != std::string::npos) ++present[fs::path(name.substr(of + 4)).stem()];
  }
  for (auto const& [total, count] : present) {
    if (count < toNumber<std::size_t>(total).value_or(0)) {
      fail(ErrorCode::InvalidArgument, "only {} of the {} files are there", count, *toNumber<std::size_t>(total));
    }
  }
}

/// What transformers or vLLM would load. Empty for a folder that was downloaded without its weights.
std::vector<fs::path> filesOfCheckpoint(fs::path const& folder, std::set<std::string> names,
                                        std::string const& single) {
  auto const index = folder / (single + ".index.json");
  std::error_code error;
  if (fs::is_regular_file(index, error)) {
    auto indexed = readShardIndex(index);
    // An index of which no file is left is stale.
    if (std::ranges::any_of(indexed, [&](std::string const& name) { return fs::exists(folder / name, error); })) {
      // transformers prefers the single file to an index, and vLLM the index.
      if (names.contains(single)) indexed.insert(single);
      names = std::move(indexed);
    }
  } else if (names.contains(single)) {
    names = {single};
  } else {
    requireAllShards(names);
  }
  std::vector<fs::path> files;
  files.reserve(names.size());
  for (auto const& name : names) files.push_back(folder / name);
  return files;
}

/// Drops what one tool saves and another does not: RoPE's table, which engines compute, and a tied output layer.
void dropRedundantTensors(std::vector<TensorSample>& samples) {
  std::set<Sha256::Value> embeddings;
  for (auto const& sample : samples) {
    if (sample.name.find("embed") != std::string::npos || sample.name.ends_with("wte.weight")) {
      embeddings.insert(sample.digest);
    }
  }
  std::erase_if(samples, [&](TensorSample const& sample) {
    return sample.name.ends_with("rotary_emb.inv_freq") ||
           (sample.name.ends_with("lm_head.weight") && embeddings.contains(sample.digest));
  });
}

bool isKvScale(TensorSample const& sample) {
  return sample.name.ends_with(".k_scale") || sample.name.ends_with(".v_scale") || sample.name.ends_with(".kv_scale") ||
         sample.name.ends_with("k_proj.output_scale") || sample.name.ends_with("v_proj.output_scale");
}

std::string describeSamples(std::vector<TensorSample> const& samples) {
  if (samples.empty()) return "none";
  Sha256 hash;
  for (auto const& sample : samples) {
    hash.add(fmt::format("{}:{}", sample.name.size(), sample.name)).add(std::as_bytes(std::span(sample.digest)));
  }
  return fmt::format("{} ({} tensor{})", shortDigest(hash.finish()), samples.size(), samples.size() == 1 ? "" : "s");
}

void warnUnidentified(fs::path const& folder, Error const& error) {
  log(LogLevel::Warning, "the weights in {} cannot be identified, so peers with other weights will not be refused: {}",
      printable(folder.native(), 1000), error.what());
}

void addTorchCheckpoint(ModelIdentity& identity, fs::path const& folder) {
  // The first of these that matches any file is the checkpoint.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kPatterns{
      {{"pytorch_model", ".bin"}, {kMistralStem, ".pth"}, {kAdapterStem, ".bin"}, {kHuggingFaceStem, ".pt"}}};
  try {
    for (auto const& pattern : kPatterns) {
      auto names = listFiles(folder, [&](std::string_view name) {
        return name.starts_with(pattern.first) && name.ends_with(pattern.second);
      });
      if (names.empty()) continue;
      auto const files = filesOfCheckpoint(folder, std::move(names), std::string(pattern.first).append(pattern.second));
      if (auto const digest = describeTorchFiles(files)) identity["weights (pytorch)"] = *digest;
      return;
    }
  } catch (Error const& error) {
    warnUnidentified(folder, error);
  }
}

/// Returns whether the folder has files of this checkpoint, readable or not.
bool addCheckpoint(ModelIdentity& identity, fs::path const& folder, std::string_view stem, std::string const& entry) {
  try {
    auto const isShard = [&](std::string_view name) {
      return name.ends_with(kSafetensors) && stemOfCheckpoint(name) == stem;
    };
    auto samples = sampleSafetensors(
        filesOfCheckpoint(folder, listFiles(folder, isShard), std::string(stem).append(kSafetensors)));
    dropRedundantTensors(samples);
    if (samples.empty()) return false;
    identity[entry] = describeSamples(samples);
    if (stem == kHuggingFaceStem) {
      std::erase_if(samples, std::not_fn(isKvScale));
      identity[kKvScalesEntry] = describeSamples(samples);
    }
  } catch (Error const& error) {
    warnUnidentified(folder, error);
  }
  return true;
}

}  // namespace

void addWeights(ModelIdentity& identity, fs::path const& folder) {
  bool const hasModel = addCheckpoint(identity, folder, kHuggingFaceStem, kWeightsEntry);
  bool const hasMistral = addCheckpoint(identity, folder, kMistralStem, "weights (consolidated)");
  if (hasModel || hasMistral) {
    // Without the entry, a peer that has the same model under an adapter would have nothing to differ from.
    if (!addCheckpoint(identity, folder, kAdapterStem, "adapter weights")) identity["adapter weights"] = "none";
  } else if (!addCheckpoint(identity, folder, kAdapterStem, kWeightsEntry)) {
    addTorchCheckpoint(identity, folder);
  }
}

}  // namespace kvferry::detail::kvcache
