#pragma once

#include <map>
#include <string>

namespace lockstep {

// Keys of Axolotl, LLaMA-Factory, TRL and PEFT, each with the job key that does
// its work.
const std::map<std::string, std::string>& ForeignKeys();

}  // namespace lockstep
