#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/units.hpp"

namespace kvferry {

enum class KvDtype { Fp32, Fp16, Bf16, Fp8, Int8, Nvfp4 };

/// "fp32", "fp16", "bf16", "fp8", "int8" or "nvfp4". Parsing also takes PyTorch's spellings, and throws
/// InvalidArgument.
std::string_view toString(KvDtype dtype) noexcept;
KvDtype parseKvDtype(std::string_view name);

/// One array that each layer of a group keeps: K, V, an MLA latent, scales, or a piece of recurrent state.
/// It has one cell of contiguous bytes for each head and token.
struct PartSpec {
  std::string name;
  std::uint32_t heads = 1;  ///< Over all ranks. TP divides them, or replicates them where there are more ranks.
  std::uint32_t cellBytes = 0;
  std::string
      format;  ///< What a cell holds, such as "bf16". kvferry never converts, so both sides' tags must be equal.

  friend bool operator==(PartSpec const&, PartSpec const&) = default;
};

/// Which tokens a group keeps.
enum class Retention {
  All,     ///< Every token.
  Window,  ///< The last `window` tokens, and the first `sinkTokens`.
  State,   ///< One cell a head for the whole request, in a block of its own.
  Cross,   ///< Every token of another input, such as an encoder's. BlockTable::tokens has their number.
};

/// "all", "window", "state" or "cross".
std::string_view toString(Retention retention) noexcept;

/// Layers that keep the same parts in the same way, and share a block table.
struct GroupSpec {
  std::string name;
  std::vector<std::uint32_t> layers;  ///< The model's layer numbers, ascending. A layer may be in several groups.
  std::vector<PartSpec> parts;
  Retention retention = Retention::All;
  Tokens window = 0;
  Tokens sinkTokens = 0;

  /// A head's tokens within a block form one opaque tile. Tiles move whole, between equal block sizes only.
  bool tiled = false;

  /// Above 1, each run of this many tokens is pooled into one cell, which exists once the last of them does. Only for
  /// Retention::All. What an unfinished cell needs belongs in a Window or State group.
  std::uint32_t tokensPerCell = 1;

  /// The window does not slide, but starts anew, empty, at each multiple of `window`. It has no sink tokens.
  bool chunked = false;

  friend bool operator==(GroupSpec const&, GroupSpec const&) = default;
};

/// A model's whole cache, whatever its sharding and memory layout. Two nodes transfer only if their specs agree.
struct CacheSpec {
  std::string model;         ///< Tells apart models of the same geometry. The same for a built-in name and its config.
  std::string revision;      ///< Of the weights, as the operator names it.
  std::uint32_t layers = 0;  ///< All the model's layers, with a cache or not. PP divides these.
  std::vector<GroupSpec> groups;

  /// What decides the cache's values, by name: a sample of the weights, RoPE, quantisation and so on. Two nodes must
  /// agree on each entry that both have. Where both name a revision, that stands in for the entries about weights.
  std::map<std::string, std::string> identity;

  /// From a built-in name, a Hugging Face config.json or Mistral's params.json, a model's folder, a file written from
  /// toJson(), or explicit geometry such as "layers=32,kv_heads=8,head_size=128". With no `dtype` it takes the
  /// config's. Throws Unsupported, naming the key, for a cache that it cannot account for, and InvalidArgument for bad
  /// input.
  static CacheSpec fromModel(std::string_view model, std::optional<KvDtype> dtype = std::nullopt);

  /// One group of K and V that keeps every token.
  static CacheSpec attention(std::uint32_t layers, std::uint32_t kvHeads, std::uint32_t headSize, KvDtype dtype);

  /// A versioned form, for files and the wire. Reading ignores unknown keys, and validates.
  std::string toJson() const;
  static CacheSpec fromJson(std::string_view json);

  /// Throws InvalidArgument for a missing, zero or absurd field.
  void validate() const;

  friend bool operator==(CacheSpec const&, CacheSpec const&) = default;
};

namespace detail {

/// Throws Mismatch, naming the first field that differs and both its values.
void requireSameSpec(CacheSpec const& context, CacheSpec const& generation);

}  // namespace detail
}  // namespace kvferry
