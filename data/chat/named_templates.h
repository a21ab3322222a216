#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// The Jinja source of "chatml" or "plain"; nullopt for any other name. Exports
// carry these sources, so they must mean the same to transformers.
std::optional<std::string> BuiltInTemplate(std::string_view name);

}  // namespace lockstep
