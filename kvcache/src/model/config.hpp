#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kvferry::detail::kvcache {

/// One object of a Hugging Face config. It remembers which keys were asked for, so that the rest can be examined.
///
/// A lookup takes all the spellings of one setting. Null counts as unset, and a value of the wrong type or range, or
/// two spellings that disagree, throw InvalidArgument naming the key.
class Config {
 public:
  using Keys = std::initializer_list<std::string_view>;

  struct Unread {
    std::string key;
    bool isFraction = false;
  };

  /// Reads UTF-8 JSON as Python writes it, which may have Infinity and NaN in it.
  static Config parse(std::string_view text);

  /// This config over `fallback`, which serves each setting that this one omits altogether: not one set to null.
  Config over(Config const& fallback) const;

  bool has(Keys keys) const;
  bool isText(Keys keys) const;
  bool isList(Keys keys) const;
  bool isNegative(Keys keys) const;

  std::optional<bool> flag(Keys keys) const;
  std::optional<std::string> text(Keys keys) const;
  std::optional<std::vector<std::string>> texts(Keys keys) const;
  std::optional<std::uint64_t> count(Keys keys, std::uint64_t most, std::uint64_t least = 1) const;
  std::uint64_t requireCount(Keys keys, std::uint64_t most, std::uint64_t least = 1) const;

  /// A list of numbers from 0 to `most`.
  std::optional<std::vector<std::uint64_t>> counts(Keys keys, std::uint64_t most) const;

  /// From one number for all layers, or from a list with one for each.
  std::optional<std::uint64_t> countAt(Keys keys, std::size_t layer, std::size_t layers, std::uint64_t most) const;

  /// From a list that repeats over the layers. Empty where it has null.
  std::optional<std::uint64_t> cycledCountAt(Keys keys, std::size_t layer, std::size_t layers,
                                             std::uint64_t most) const;

  /// From a list with one for each layer, or a string with a letter for each.
  std::optional<std::string> textAt(Keys keys, std::size_t layer, std::size_t layers) const;

  /// Empty unless `key` holds an object.
  std::optional<Config> child(std::string_view key) const;

  /// The objects of a list with one for each layer, or of an object whose keys are layer numbers.
  std::vector<std::optional<Config>> layerChildren(std::string_view key, std::size_t layers) const;

  /// Marks keys as accounted for.
  void ignore(Keys keys) const;

  /// This object's keys that nothing asked for, except those that are switched off: null, false, 0, -1 or empty.
  std::vector<Unread> unread() const;

  /// For messages: "'text_config.head_dim'".
  std::string quoted(std::string_view key) const;

 private:
  struct Object;
  struct Found;

  explicit Config(std::shared_ptr<Object const> object) : objects_{std::move(object)} {}
  Found find(Keys keys) const;

  std::vector<std::shared_ptr<Object const>> objects_;  ///< The first that has a setting serves it.
};

/// Throws InvalidArgument for a list that does not have an entry for each layer.
[[noreturn]] void rejectLength(std::string_view quotedKey, std::size_t entries, std::size_t layers);

/// Throws Unsupported with `reason`, and says how to give the geometry instead.
[[noreturn]] void refuse(std::string_view reason);

// In unknown_keys.cpp.

/// Refuses a config with a key that was not read, if its name suggests that it bears on the cache.
void requireNoUnknownKeys(Config const& config);

/// The same for a config that only wraps the decoder's, most of whose keys are about other parts of the model.
void requireNoUnknownWrapperKeys(Config const& wrapper, Config const& decoder);

}  // namespace kvferry::detail::kvcache
