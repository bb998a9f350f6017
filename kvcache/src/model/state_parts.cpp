#include "kvferry/detail/fail.hpp"
#include "model/layer_parts.hpp"
#include "model/words.hpp"
#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr std::uint64_t kMaxKernel = 1024;
constexpr std::uint64_t kMaxExpansion = 1024;

struct StateTypes {
  KvDtype convolution;
  KvDtype recurrence;
};

/// A convolution needs the inputs before the current one.
std::uint64_t keptColumns(Config const& config, Config::Keys kernel) {
  return config.requireCount(kernel, kMaxKernel, 2) - 1;
}

std::uint64_t requireHiddenSize(Config const& config) {
  auto const hidden = hiddenSizeOf(config);
  if (!hidden) fail(ErrorCode::InvalidArgument, "{} is missing", config.quoted("hidden_size"));
  return *hidden;
}

KvDtype recurrenceTypeOf(Config const& config) {
  Config::Keys const keys{"mamba_ssm_cache_dtype", "mamba_ssm_dtype"};
  auto const name = config.text(keys).value_or("auto");
  if (name == "auto") return KvDtype::Fp32;
  if (!isListed(name, "float32 float16 bfloat16")) {
    refuse(fmt::format("{} is '{}'", config.quoted(*keys.begin()), printable(name)));
  }
  return parseKvDtype(name);
}

struct DeltaNet {
  std::uint64_t keyHeads;
  std::uint64_t keySize;
  std::uint64_t valueHeads;
  std::uint64_t valueSize;
  std::uint64_t columns;
};

Parts deltaNetParts(DeltaNet const& net, StateTypes types) {
  Parts parts;
  addPart(parts, "conv_q", net.keyHeads, net.keySize * net.columns, types.convolution);
  addPart(parts, "conv_k", net.keyHeads, net.keySize * net.columns, types.convolution);
  addPart(parts, "conv_v", net.valueHeads, net.valueSize * net.columns, types.convolution);
  addPart(parts, "ssm", net.valueHeads, net.keySize * net.valueSize, types.recurrence);
  return parts;
}

DeltaNet gatedDeltaNetOf(Config const& config) {
  return {config.requireCount({"linear_num_key_heads"}, kMaxHeads),
          config.requireCount({"linear_key_head_dim"}, kMaxHeadSize),
          config.requireCount({"linear_num_value_heads"}, kMaxHeads),
          config.requireCount({"linear_value_head_dim"}, kMaxHeadSize),
          keptColumns(config, {"linear_conv_kernel_dim"})};
}

/// Kimi's, whose keys and values have the same shape.
DeltaNet evenDeltaNetOf(Config const& config, std::string_view heads, std::string_view size, std::string_view kernel) {
  auto const count = config.requireCount({heads}, kMaxHeads);
  auto const elements = config.requireCount({size}, kMaxHeadSize);
  return {count, elements, count, elements, keptColumns(config, {kernel})};
}

std::uint64_t mambaChannelsOf(Decoder const& decoder) {
  auto const& config = decoder.config;
  constexpr auto kMost = std::uint64_t{kMaxHeads} * kMaxHeadSize;
  // Only where there are no MLPs is intermediate_size the mixer's.
  bool const onlyMamba = isListed(decoder.type, "mamba falcon_mamba");
  if (auto const channels = config.count({onlyMamba ? "intermediate_size" : "mamba_d_ssm"}, kMost)) return *channels;
  return config.requireCount({"mamba_expand", "expand"}, kMaxExpansion) * requireHiddenSize(config);
}

std::uint64_t mambaStateSizeOf(Config const& config) {
  return config.requireCount({"mamba_d_state", "ssm_state_size", "state_size"}, kMaxHeadSize);
}

std::uint64_t mambaColumnsOf(Config const& config) { return keptColumns(config, {"mamba_d_conv", "conv_kernel"}); }

/// It has no heads. TP divides its channels, so each is a head.
Parts mamba1Parts(Decoder const& decoder, StateTypes types) {
  auto const channels = mambaChannelsOf(decoder);
  Parts parts;
  addPart(parts, "conv", channels, mambaColumnsOf(decoder.config), types.convolution);
  addPart(parts, "ssm", channels, mambaStateSizeOf(decoder.config), types.recurrence);
  return parts;
}

Parts mamba2Parts(Decoder const& decoder, Config::Keys headsKeys, Config::Keys sizeKeys, StateTypes types) {
  auto const& config = decoder.config;
  auto const heads = config.requireCount(headsKeys, kMaxHeads);
  bool const sizeIsAuto = config.isText(sizeKeys) && config.text(sizeKeys) == "auto";
  auto size = sizeIsAuto ? std::nullopt : config.count(sizeKeys, kMaxHeadSize);
  if (!size) {
    auto const channels = mambaChannelsOf(decoder);
    if (channels % heads != 0) {
      fail(ErrorCode::InvalidArgument, "{} is {}, which does not divide Mamba's {} channels",
           config.quoted(*headsKeys.begin()), heads, channels);
    }
    size = channels / heads;
  }
  config.ignore({"mamba_expand", "mamba_d_ssm"});
  auto const groups = config.requireCount({"mamba_n_groups", "n_groups", "mamba_ngroups"}, kMaxHeads);
  auto const stateSize = mambaStateSizeOf(config);
  auto const columns = mambaColumnsOf(config);

  Parts parts;
  addPart(parts, "conv_x", heads, *size * columns, types.convolution);
  addPart(parts, "conv_b", groups, stateSize * columns, types.convolution);
  addPart(parts, "conv_c", groups, stateSize * columns, types.convolution);
  addPart(parts, "ssm", heads, *size * stateSize, types.recurrence);
  return parts;
}

/// MiniMax's has a square matrix for each query head, and no convolution.
Parts lightningParts(Config const& config, StateTypes types) {
  auto const heads = config.requireCount({"num_attention_heads"}, kMaxHeads);
  auto const size = config.count({"head_dim"}, kMaxHeadSize).value_or(requireHiddenSize(config) / heads);
  Parts parts;
  addPart(parts, "ssm", heads, size * size, types.recurrence);
  return parts;
}

}  // namespace

Parts recurrentParts(Decoder const& decoder, KvDtype dtype) {
  auto const& config = decoder.config;
  StateTypes const types{dtype, recurrenceTypeOf(config)};

  if (config.has({"linear_num_value_heads"})) return deltaNetParts(gatedDeltaNetOf(config), types);
  if (auto const linear = config.child("linear_attn_config")) {
    config.ignore({"linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"});
    linear->ignore({"kda_layers", "full_attn_layers"});
    auto const net = evenDeltaNetOf(*linear, "num_heads", "head_dim", "short_conv_kernel_size");
    requireNoUnknownKeys(*linear);
    return deltaNetParts(net, types);
  }
  if (config.has({"linear_num_heads"})) {
    return deltaNetParts(evenDeltaNetOf(config, "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"),
                         types);
  }
  if (decoder.type == "mamba2") return mamba2Parts(decoder, {"num_heads"}, {"head_dim"}, types);
  if (Config::Keys const heads{"mamba_n_heads", "mamba_num_heads"}; config.has(heads)) {
    return mamba2Parts(decoder, heads, {"mamba_d_head", "mamba_head_dim"}, types);
  }
  if (decoder.type == "zamba2") return mamba2Parts(decoder, {"n_mamba_heads"}, {"mamba_headdim"}, types);
  // Earlier models of this type have no convolution, and another state.
  if (decoder.type == "bailing_hybrid" && config.has({"short_conv_kernel_size"})) {
    return deltaNetParts(evenDeltaNetOf(config, "num_attention_heads", "head_dim", "short_conv_kernel_size"), types);
  }
  if (isListed(decoder.type, "mamba falcon_mamba jamba")) return mamba1Parts(decoder, types);
  if (isListed(decoder.type, "minimax minimax_text_01 minimax_m1")) return lightningParts(config, types);
  refuse(fmt::format("there are recurrent layers, but no key such as {} or 'linear_num_value_heads' gives their state",
                     config.quoted("mamba_n_heads")));
}

Parts convolutionParts(Config const& config, KvDtype dtype) {
  auto const channels = config.count({"conv_dim"}, kMaxHeads).value_or(requireHiddenSize(config));
  config.ignore({"conv_dim_out"});
  Parts parts;
  addPart(parts, "conv", channels, keptColumns(config, {"conv_L_cache"}), dtype);
  return parts;
}

void ignoreUnusedStateKeys(Config const& config) {
  config.ignore({"mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_expand",
                 "conv_L_cache", "conv_dim"});
}

}  // namespace kvferry::detail::kvcache
