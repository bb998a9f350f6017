#include "kvferry/detail/identity.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <nlohmann/json.hpp>
#include <random>

#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry::identity_test {
namespace {

using detail::identifyModel;
using detail::ModelIdentity;
using nlohmann::json;
using test::ScratchFolder;
using test::throws;
using Tensors = std::map<std::string, std::string>;

constexpr std::string_view kConfig =
    R"({"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64, "rope_theta": 5e5})";

std::string noise(std::size_t bytes, unsigned seed) {
  std::mt19937 random(seed);
  std::string data(bytes, '\0');
  for (auto& byte : data) byte = static_cast<char>(random());
  return data;
}

std::string withSize(std::string const& header) {
  std::uint64_t const size = header.size();
  return std::string(reinterpret_cast<char const*>(&size), sizeof size) + header;
}

std::string safetensors(Tensors const& tensors) {
  json header{{"__metadata__", {{"saved", detail::randomId()}}}};
  std::string data;
  for (auto const& [name, bytes] : tensors) {
    header[name] = {
        {"dtype", "U8"}, {"shape", {bytes.size()}}, {"data_offsets", {data.size(), data.size() + bytes.size()}}};
    data += bytes;
  }
  return withSize(header.dump()) + data;
}

Tensors smallModel() {
  return {{"model.embed_tokens.weight", noise(100'000, 1)},
          {"model.layers.0.qkv_proj.weight", noise(300'001, 2)},
          {"model.layers.1.qkv_proj.weight", noise(300'001, 3)},
          {"model.layers.1.norm.weight", noise(128, 4)},
          {"model.layers.1.unused", ""}};
}

ModelIdentity identifyFiles(std::map<std::string, std::string> const& files) {
  ScratchFolder const folder;
  folder.write("/config.json", kConfig);
  for (auto const& [name, contents] : files) folder.write("/" + name, contents);
  return identifyModel(folder.path());
}

std::string weightsOf(Tensors const& tensors) {
  return identifyFiles({{"model.safetensors", safetensors(tensors)}}).at("weights");
}

std::map<std::string, std::string> shardsOf(Tensors const& tensors) {
  std::map<std::string, std::string> files;
  json index;
  auto number = tensors.size();
  for (auto const& [name, bytes] : tensors) {
    auto const file = fmt::format("model-{:05}-of-{:05}.safetensors", number--, tensors.size());
    files[file] = safetensors({{name, bytes}});
    index["weight_map"][name] = file;
  }
  files["model.safetensors.index.json"] = index.dump();
  return files;
}

TEST(Weights, DoNotDependOnThePathOrTheFiles) {
  auto const whole = weightsOf(smallModel());
  auto files = shardsOf(smallModel());
  EXPECT_EQ(identifyFiles(files).at("weights"), whole);

  files["left-over.safetensors"] = safetensors({{"other", "x"}});
  EXPECT_EQ(identifyFiles(files).at("weights"), whole);

  files.erase("left-over.safetensors");
  auto const staleIndex = files.extract("model.safetensors.index.json").mapped();
  files["._model.safetensors"] = "from macOS";
  EXPECT_EQ(identifyFiles(files).at("weights"), whole);

  EXPECT_EQ(
      identifyFiles({{"model.safetensors", safetensors(smallModel())}, {"model.safetensors.index.json", staleIndex}})
          .at("weights"),
      whole);
  EXPECT_EQ(identifyFiles({{"model.safetensors", safetensors(smallModel())},
                           {"optimizer.safetensors", safetensors({{"step", "1"}})}})
                .at("weights"),
            whole);
}

TEST(Weights, ChangeWithAnyOneTensor) {
  auto const original = weightsOf(smallModel());
  for (auto const& [name, bytes] : smallModel()) {
    auto tuned = smallModel();
    tuned[name] = noise(std::max<std::size_t>(bytes.size(), 1), 99);
    EXPECT_NE(weightsOf(tuned), original) << name;
  }
  auto swapped = smallModel();
  std::swap(swapped["model.layers.0.qkv_proj.weight"], swapped["model.layers.1.qkv_proj.weight"]);
  EXPECT_NE(weightsOf(swapped), original);
}

TEST(Weights, ChangeWithAnyTenthOfAFusedTensor) {
  auto const original = weightsOf(smallModel());
  for (std::size_t tenth = 0; tenth < 10; ++tenth) {
    auto tuned = smallModel();
    tuned["model.layers.1.qkv_proj.weight"].replace(tenth * 30'000, 30'000, noise(30'000, 99));
    EXPECT_NE(weightsOf(tuned), original) << tenth;
  }
}

TEST(Weights, ChangeWithOneOfThousandsOfExperts) {
  Tensors experts;
  for (unsigned i = 0; i < 2100; ++i) experts[fmt::format("experts.{}.weight", i)] = std::string(1100, 'a');
  auto const original = weightsOf(experts);
  experts["experts.1234.weight"] = std::string(1100, 'b');
  EXPECT_NE(weightsOf(experts), original);
}

TEST(Weights, IgnoreWhatOnlySomeToolsSave) {
  auto saved = smallModel();
  saved["lm_head.weight"] = saved["model.embed_tokens.weight"];
  saved["model.layers.0.rotary_emb.inv_freq"] = noise(64, 5);
  EXPECT_EQ(weightsOf(saved), weightsOf(smallModel()));
  saved["lm_head.weight"] = noise(100'000, 6);
  EXPECT_NE(weightsOf(saved), weightsOf(smallModel()));
}

TEST(Weights, KeepMistralsTwoFormsApart) {
  auto const hub = safetensors(smallModel());
  auto const native = safetensors({{"layers.0.attention.wk.weight", noise(5000, 7)}});
  auto const both = identifyFiles({{"model.safetensors", hub}, {"consolidated.safetensors", native}});
  auto const nativeOnly = identifyFiles({{"consolidated.safetensors", native}});
  EXPECT_EQ(both.at("weights"), weightsOf(smallModel()));
  EXPECT_EQ(both.at("weights (consolidated)"), nativeOnly.at("weights (consolidated)"));
  EXPECT_FALSE(nativeOnly.contains("weights"));
}

TEST(Weights, OfAnAdapterComeWithItsScale) {
  auto const identify = [](unsigned seed, std::string_view config) {
    ScratchFolder const folder;
    folder.write("/adapter_config.json", config);
    folder.write("/adapter_model.safetensors", safetensors({{"k_proj.lora_A.weight", noise(512, seed)}}));
    return identifyModel(folder.path());
  };
  auto const first = identify(1, R"({"r": 8, "lora_alpha": 16, "base_model_name_or_path": "/a"})");
  EXPECT_EQ(first, identify(1, R"({"r": 8, "lora_alpha": 16.0, "use_rslora": false, "rank_pattern": {}})"));
  EXPECT_NE(first.at("weights"), identify(2, "{}").at("weights"));
  EXPECT_NE(first, identify(1, R"({"r": 8, "lora_alpha": 32})"));
  EXPECT_NE(first, identify(1, R"({"r": 8, "lora_alpha": 16, "use_rslora": true})"));
}

TEST(Weights, AreNotClaimedUnlessWhole) {
  auto const whole = safetensors(smallModel());
  auto const entry = [](std::string const& offsets) {
    return withSize(R"({"a": {"dtype": "U8", "shape": [4], "data_offsets": )" + offsets + "}}") + "1234";
  };
  for (auto const& bad : std::vector<std::string>{
           "", "short", whole.substr(0, 100), whole.substr(0, whole.size() - 1), std::string(64, '\xff'),
           "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", withSize("[]"),
           withSize("{\"a\": 1}"), withSize(std::string(100'000, '[')), entry("[4, 0]"), entry("[-1, 4]"), entry("[0]"),
           entry("[0, \"4\"]"), entry("[0, 18446744073709551615]")}) {
    auto const identity = identifyFiles({{"model.safetensors", bad}});
    EXPECT_FALSE(identity.contains("weights") || identity.contains("kv scales")) << bad.size();
    EXPECT_EQ(identity.at("rope theta"), "500000");
  }
  EXPECT_TRUE(identifyFiles({{"model.safetensors", entry("[0, 4]")}}).contains("weights"));

  auto files = shardsOf(smallModel());
  files.erase("model-00002-of-00005.safetensors");
  EXPECT_FALSE(identifyFiles(files).contains("weights"));
  files.erase("model.safetensors.index.json");
  EXPECT_FALSE(identifyFiles(files).contains("weights"));
}

TEST(Weights, AreNotSoughtInAPipeOrOutsideTheFolder) {
  ScratchFolder const folder;
  folder.write("/model.safetensors", safetensors(smallModel()));
  folder.write("/a/model.safetensors.index.json", R"({"weight_map": {"a": "../model.safetensors"}})");
  folder.write("/b/config.json", kConfig);
  ASSERT_EQ(::mkfifo((folder.path() + "/b/model.safetensors").c_str(), 0600), 0);
  EXPECT_FALSE(identifyModel(folder.path() + "/a").contains("weights"));
  EXPECT_FALSE(identifyModel(folder.path() + "/b").contains("weights"));
}

TEST(Identity, FollowsTheKindOfArgument) {
  ScratchFolder const folder;
  folder.write("/config.json", kConfig);
  folder.write("/another.json", kConfig);
  folder.write("/spec.json", CacheSpec::attention(1, 1, 8, KvDtype::Bf16).toJson());
  folder.write("/model.safetensors", safetensors(smallModel()));
  EXPECT_EQ(identifyModel(folder.path() + "/config.json"), identifyModel(folder.path()));
  EXPECT_EQ(identifyModel(folder.path() + "/another.json"), detail::identifyCheckpoint({}, kConfig));
  for (auto const& model : {folder.path() + "/spec.json", std::string("llama-3.1-8b"), std::string("layers=2")}) {
    EXPECT_EQ(identifyModel(model), ModelIdentity()) << model;
  }
  auto const overridden = detail::identifyCheckpoint(folder.path(), R"({"rope_theta": 7, "limit": [0, Infinity]})");
  EXPECT_EQ(overridden.at("rope theta"), "7");
  EXPECT_EQ(overridden.at("weights"), weightsOf(smallModel()));
}

CacheSpec specWith(ModelIdentity identity, std::string revision = "", KvDtype dtype = KvDtype::Bf16) {
  auto spec = CacheSpec::attention(1, 1, 16, dtype);
  spec.identity = std::move(identity);
  spec.revision = std::move(revision);
  spec.validate();
  return spec;
}

/// The message of the mismatch, or nothing.
std::string refusal(CacheSpec const& context, CacheSpec const& generation) {
  try {
    detail::requireSameSpec(context, generation);
  } catch (Error const& error) {
    EXPECT_EQ(error.code(), ErrorCode::Mismatch);
    return error.what();
  }
  return "";
}

std::string refusalOfConfigs(std::string const& context, std::string const& generation) {
  return refusal(specWith(detail::identifyCheckpoint({}, "{" + context + "}")),
                 specWith(detail::identifyCheckpoint({}, "{" + generation + "}")));
}

TEST(Identity, ComparesWhatBothKnow) {
  EXPECT_EQ(refusal(specWith({{"weights", "a"}, {"x", "1"}}), specWith({{"x", "1"}, {"y", "2"}})), "");
  EXPECT_EQ(refusal(specWith({{"weights", "a"}}), specWith({{"weights", "b"}})),
            "the two sides' models differ in weights: context has 'a', generation has 'b'. Load the same checkpoint on "
            "both or, if they are meant to share caches, give both the same revision");
  EXPECT_EQ(refusal(specWith({{"drafter weights", "a"}, {"x", "1"}}), specWith({{"drafter weights", "b"}, {"x", "2"}})),
            "the two sides' models differ in x: context has '1', generation has '2'; and in drafter weights: context "
            "has 'a', generation has 'b'. Start both from the same checkpoint, with the same overrides");
}

TEST(Identity, TellsAModelFromItselfUnderAnAdapter) {
  auto const base = safetensors(smallModel());
  auto const adapter = safetensors({{"k_proj.lora_A.weight", noise(512, 1)}});
  auto const message =
      refusal(specWith(identifyFiles({{"model.safetensors", base}})),
              specWith(identifyFiles({{"model.safetensors", base}, {"adapter_model.safetensors", adapter}})));
  EXPECT_NE(message.find("adapter weights: context has 'none'"), std::string::npos) << message;
}

TEST(Identity, ARevisionDecidesAboutWeightsOnly) {
  EXPECT_EQ(refusal(specWith({{"drafter weights", "a"}}, "r1"), specWith({{"drafter weights", "b"}}, "r1")), "");
  EXPECT_NE(refusal(specWith({{"weights", "a"}}, "r1"), specWith({{"weights", "a"}}, "r2")), "");
  EXPECT_NE(refusal(specWith({{"rope theta", "1"}}, "r1"), specWith({{"rope theta", "2"}}, "r1")), "");
}

TEST(Identity, KvScalesMatterToAQuantisedCache) {
  auto const scaled = [](std::string const& scale, KvDtype dtype) {
    auto tensors = smallModel();
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = scale;
    return specWith(identifyFiles({{"model.safetensors", safetensors(tensors)}}), "r1", dtype);
  };
  EXPECT_EQ(refusal(scaled("1111", KvDtype::Fp8), scaled("1111", KvDtype::Fp8)), "");
  EXPECT_NE(refusal(scaled("1111", KvDtype::Fp8), scaled("1112", KvDtype::Fp8)).find("kv scales"), std::string::npos);
  EXPECT_EQ(refusal(scaled("1111", KvDtype::Bf16), scaled("1112", KvDtype::Bf16)), "");
}

TEST(Identity, SaysWhetherWeightsAreKnown) {
  EXPECT_FALSE(detail::identifiesWeights(specWith({{"weights quantisation", "none"}, {"drafter weights", "a"}})));
  EXPECT_TRUE(detail::identifiesWeights(specWith({}, "r1")));
  EXPECT_TRUE(detail::identifiesWeights(specWith({{"weights (loaded)", "a"}})));
  EXPECT_FALSE(detail::comparesWeights(specWith({{"weights (loaded)", "a"}}), specWith({{"weights", "a"}})));
}

TEST(Settings, AgreeInEverySpelling) {
  for (auto const& [older, newer] : std::vector<std::pair<std::string, std::string>>{
           {R"("rope_theta": 10000.0, "rope_scaling": null)",
            R"("rope_parameters": {"rope_theta": 10000, "rope_type": "default"})"},
           {R"("model_type": "llama")", R"("rope_parameters": {"rope_theta": 1e4})"},
           {R"("rope_theta": 5, "max_position_embeddings": 9, "rope_scaling": {"type": "yarn", "factor": 4})",
            R"("text_config": {"rope_parameters": {"rope_theta": 5, "rope_type": "deepseek_yarn", "type": "yarn",
               "factor": 4.0, "beta_fast": 32, "original_max_position_embeddings": 9}})"},
           {R"("rotary_emb_base": 5, "rotary_pct": 0.25)",
            R"("rope_parameters": {"rope_theta": 5, "partial_rotary_factor": 0.25})"},
           {R"("rope_scaling": {"type": "mrope", "mrope_section": [1, 2]})",
            R"("rope_parameters": {"rope_type": "default", "mrope_section": [1, 2]})"},
           {R"("rope_theta": 5, "quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"})",
            R"("rope_theta": 5, "quantization_config": {"quantization": {"quant_algo": "FP8"}})"},
           {R"("rope_theta": 5, "use_cache": true, "_name_or_path": "a", "max_position_embeddings": 9)",
            R"("rope_theta": 5, "final_logit_softcapping": 30, "attention_dropout": 0.1)"},
       }) {
    EXPECT_EQ(detail::identifyCheckpoint({}, "{" + older + "}"), detail::identifyCheckpoint({}, "{" + newer + "}"));
  }
  EXPECT_EQ(refusalOfConfigs(R"("model_type": "mixtral")", R"("rope_theta": 1e6, "rms_norm_eps": 1e-5)"), "");
}

TEST(Settings, NameWhatDiffers) {
  std::string const gemma = R"("rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear",
                               "factor": 8})";
  auto const newerGemma = [](int local, int factor) {
    return fmt::format(R"("rope_parameters": {{"sliding_attention": {{"rope_theta": {}}},
                          "full_attention": {{"rope_theta": 1e6, "rope_type": "linear", "factor": {}}}}})",
                       local, factor);
  };
  EXPECT_EQ(refusalOfConfigs(gemma, newerGemma(10000, 8)), "");
  for (auto const& [context, generation, phrase] : std::vector<std::array<std::string, 3>>{
           {gemma, newerGemma(10000, 4), "rope factor: context has '8', generation has '4'"},
           {gemma, newerGemma(500, 8), "rope theta (sliding_attention): context has '10000', generation has '500'"},
           {R"("rope_theta": 5)", R"("rope_theta": 5, "rope_scaling": {"rope_type": "yarn", "factor": 4})",
            "rope type: context has 'default', generation has 'yarn'"},
           {R"("rope_scaling": {"type": "yarn"})", R"("rope_scaling": {"type": "yarn", "mscale": 0.7})", "rope mscale"},
           {R"("rope_scaling": {"type": "dynamic"}, "max_position_embeddings": 8)",
            R"("rope_scaling": {"type": "dynamic"}, "max_position_embeddings": 9)", "max_position_embeddings"},
           {R"("rope_scaling": {"long_factor": )" + json(std::vector(200, 1.5)).dump() + "}",
            R"("rope_scaling": {"long_factor": )" + json(std::vector(200, 1.6)).dump() + "}", "long_factor"},
           {R"("attn_config": {"rope_theta": 5})", R"("attn_config": {"rope_theta": 6})",
            "rope theta: context has '5'"},
           {R"("rms_norm_eps": 1e-5)", R"("rms_norm_eps": 1e-6)", "rms_norm_eps: context has '1e-05'"},
           {R"("num_experts_per_tok": 8)", R"("num_experts_per_tok": 4)", "num_experts_per_tok"},
           {R"("attn_logit_softcapping": 50)", R"("attn_logit_softcapping": null)", "generation has 'none'"},
           {R"("hidden_act": "silu")", R"("hidden_act": "g\u00e9lu\n")", "hidden_act"},
           {"", R"("quantization_config": {"quant_method": "awq"})", "context has 'none', generation has 'awq'"},
       }) {
    EXPECT_NE(refusalOfConfigs(context, generation).find(phrase), std::string::npos) << phrase;
  }
}

TEST(Settings, ComeFromMistralsAndModelOptsFiles) {
  ScratchFolder const folder;
  folder.write("/params.json", R"({"dim": 64, "n_layers": 2, "rope_theta": 1e6, "norm_eps": 1e-5})");
  EXPECT_EQ(identifyModel(folder.path()),
            (ModelIdentity{{"rms_norm_eps", "1e-05"}, {"rope theta", "1000000"}, {"rope type", "default"}}));
  folder.write("/params.json", R"({"dim": 64, "n_layers": 2, "rope_theta": 1e6, "use_scaled_rope": true})");
  EXPECT_EQ(identifyModel(folder.path()).at("rope type"), "llama3");
  EXPECT_EQ(identifyFiles({{"hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})"}})
                .at("weights quantisation"),
            "nvfp4");
}

TEST(Settings, OfTheWrongTypeAreHarmless) {
  for (std::string const key :
       {"rope_scaling", "rope_parameters", "quantization_config", "text_config", "model_type"}) {
    for (std::string const value : {"1", "\"x\"", "[]", "[{}]", "{}", R"({"type": [], "config_groups": 3, "a": {}})"}) {
      auto const config = fmt::format("\"{}\": {}", key, value);
      EXPECT_EQ(refusalOfConfigs(config, config), "");
    }
  }
  json crowded;
  for (int i = 0; i < 300; ++i) crowded[fmt::format("scale_{}", i)] = i;
  EXPECT_TRUE(
      throws(ErrorCode::InvalidArgument, {"301 settings"}, [&] { detail::identifyCheckpoint({}, crowded.dump()); }));
}

}  // namespace
}  // namespace kvferry::identity_test
