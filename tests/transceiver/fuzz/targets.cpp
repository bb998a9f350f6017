#include "transceiver/fuzz/targets.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "protocol/ticket_codec.hpp"
#include "support/config_text.hpp"
#include "transceiver/protocol/samples.hpp"

namespace kvferry::fuzz {
namespace {

namespace wire = detail::wire;

/// Nothing if it was refused with one of `codes`. Any other exception is a bug.
template <class Read>
auto tryTo(std::initializer_list<ErrorCode> codes, Read read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (Error const& error) {
    if (std::ranges::find(codes, error.code()) == codes.end()) throw;
    return std::nullopt;
  }
}

bool runMessage(std::string_view input) {
  auto const message = tryTo({ErrorCode::Protocol}, [&] { return wire::decode(bytesOf(input)); });
  if (!message) return false;
  auto const frame = wire::encode(*message);
  require(wire::encode(wire::decode(frame)) == frame, "a message changed on its second trip");
  return true;
}

std::vector<std::string> messageSeeds() {
  std::vector<std::string> seeds;
  for (auto const& sample : test::samples()) seeds.push_back(textOf(test::fromHex(sample.hex)));
  return seeds;
}

template <class Value>
bool parses(std::string_view text) {
  auto const value = tryTo({ErrorCode::InvalidArgument}, [&] { return Value::parse(text); });
  require(!value || Value::parse(value->toString()) == *value, "a ticket or descriptor changed on its second trip");
  return value.has_value();
}

/// Takes the text, or the bytes inside it, since few mutations of base64 get past the decoder.
bool runTicket(std::string_view input) {
  auto const inner = tryTo({ErrorCode::Protocol}, [&] { return wire::decodeTicket(bytesOf(input)); });
  return inner ? parses<Ticket>(inner->toString()) : parses<Ticket>(input) || parses<Descriptor>(input);
}

std::vector<std::string> ticketSeeds() {
  Topology const topology{.tp = 2, .pp = 2, .attentionDp = true, .stageLayers = {3, 5}};
  Ticket const other{"id", 1, {{"[::1%lo]:1", topology, 0}, {"10.0.0.1:65535", topology, 2}}};
  return {std::string(test::kTicketText), std::string(test::kDescriptorText),
          textOf(wire::encodeTicket(test::sampleTicket())), textOf(wire::encodeTicket(other))};
}

bool runConfig(std::string_view input) {
  auto const spec =
      tryTo({ErrorCode::InvalidArgument, ErrorCode::Unsupported}, [&] { return test::specFromConfigText(input); });
  if (!spec) return false;
  spec->validate();
  require(CacheSpec::fromJson(spec->toJson()) == *spec, "a spec changed on its way through JSON");
  return true;
}

std::vector<std::string> configSeeds() {
  std::string const common =
      R"("num_hidden_layers":4,"hidden_size":64,"num_attention_heads":4,"torch_dtype":"bfloat16")";
  auto const config = [&](std::string const& keys) { return "{" + common + "," + keys + "}"; };
  return {
      config(R"("model_type":"llama","num_key_value_heads":2,"head_dim":16)"),
      config(R"("model_type":"mistral","num_key_value_heads":2,"sliding_window":128)"),
      config(
          R"("model_type":"deepseek_v3","kv_lora_rank":32,"qk_rope_head_dim":8,"qk_nope_head_dim":8,"v_head_dim":8)"),
      config(R"("model_type":"mllama_text_model","num_key_value_heads":2,"cross_attention_layers":[1])"),
      config(R"("model_type":"jamba","num_key_value_heads":2,"attn_layer_period":2,"attn_layer_offset":1,)"
             R"("mamba_d_state":16,"mamba_d_conv":4,"mamba_expand":2)"),
      config(R"("model_type":"qwen3_next","num_key_value_heads":2,"head_dim":16,"full_attention_interval":2,)"
             R"("linear_conv_kernel_dim":4,"linear_key_head_dim":8,"linear_value_head_dim":8,)"
             R"("linear_num_key_heads":2,"linear_num_value_heads":4)"),
      R"({"model_type":"gemma3","text_config":)" +
          config(R"("model_type":"gemma3_text","num_key_value_heads":2,"head_dim":16,"sliding_window":8,"layer_types":)"
                 R"(["sliding_attention","full_attention","sliding_attention","full_attention"])") +
          "}",
      CacheSpec::attention(2, 2, 16, KvDtype::Nvfp4).toJson(),
  };
}

}  // namespace

std::span<Target const> targets() {
  static constexpr std::array kTargets{
      Target{"message", runMessage, messageSeeds}, Target{"machine", runMachine, machineSeeds},
      Target{"framing", runFraming, framingSeeds}, Target{"chunk", runChunk, chunkSeeds},
      Target{"ticket", runTicket, ticketSeeds},    Target{"config", runConfig, configSeeds}};
  return kTargets;
}

}  // namespace kvferry::fuzz
