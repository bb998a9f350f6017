#pragma once

#include <optional>
#include <string>

#include "cli/command.hpp"
#include "kvferry/spec.hpp"

namespace kvferry::tools {

struct ModelOptions {
  std::string model;
  std::optional<KvDtype> kvDtype;

  /// Adds --model and --kv-dtype. --model is required unless `model` holds a default. Returns --model.
  Option& declare(Command& command) {
    auto& option = command.option("--model", model,
                                  "A built-in name such as llama-3.1-8b, a config.json, a params.json or their folder, "
                                  "or layers=N,kv_heads=N,head_size=N");
    option.placeholder = "MODEL";
    option.required = model.empty();
    command.option("--kv-dtype", kvDtype, "fp32, fp16, bf16, fp8, int8 or nvfp4. By default the config's");
    return option;
  }

  CacheSpec spec() const { return CacheSpec::fromModel(model, kvDtype); }
};

}  // namespace kvferry::tools
