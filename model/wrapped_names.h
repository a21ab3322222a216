// A language model beside a vision tower has one set of names in published
// files and older adapters, and another in transformers' modules today.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

// A name's start in published files, and in transformers' modules.
inline constexpr std::array<std::pair<std::string_view, std::string_view>, 2>
    kWrappedNames = {{{"language_model.model.", "model.language_model."},
                      {"language_model.lm_head.", "lm_head."}}};

// Both leave any other name as it is.
inline std::string ModuleNameOf(std::string name) {
  for (const auto& [published, module] : kWrappedNames) {
    if (name.starts_with(published))
      return name.replace(0, published.size(), module);
  }
  return name;
}

inline std::string PublishedNameOf(std::string name) {
  for (const auto& [published, module] : kWrappedNames) {
    if (name.starts_with(module))
      return name.replace(0, module.size(), published);
  }
  return name;
}

// transformers also loads the language model alone from such a checkpoint. Its
// adapters then lack the wrapper's names, and its saved weights keep them.
inline std::string WrappedNameOf(std::string name) {
  for (const std::string_view start : {"model.layers.", "model.embed_tokens",
                                       "model.norm", "model.per_layer_"}) {
    if (name.starts_with(start))
      return name.insert(name.find('.'), ".language_model");
  }
  return ModuleNameOf(std::move(name));
}

inline std::string UnwrappedNameOf(std::string name) {
  const std::string_view start = kWrappedNames.front().second;
  return name.starts_with(start) ? name.replace(0, start.size(), "model.")
                                 : name;
}

}  // namespace lockstep
