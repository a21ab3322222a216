// The DPO jobs that tests/golden/preference has TRL's results for.
#pragma once

#include "tests/end_to_end/command.h"

namespace lockstep {

// `kind` is "texts", in full, or "chats", under an adapter. Later settings win.
inline Arguments PreferenceSettings(const std::string& kind,
                                    const Arguments& more = {}) {
  Arguments settings = {
      kind == "texts" ? "model.path=" + Golden("qwen3")
                      : "model.adapter=" + Golden("llama/adapter"),
      "data.train=" + Golden("preference/" + kind + ".jsonl"),
      "data={tokenizer: bytes, sequence_length: 48}",
      "data.chat_template=" + Golden("preference/template.jinja"),
      "training={objective: dpo, dpo: {beta: 0.2}, steps: 12}",
      "training.global_batch_size=5",
      "schedule={kind: constant, warmup_steps: 0}"};
  settings.insert(settings.end(), more.begin(), more.end());
  return settings;
}

inline std::vector<double> TrlResult(const std::string& kind,
                                     const std::string& key) {
  return ValueOf(ReadJsonObject(Golden("preference/expected.json")))[kind][key];
}

}  // namespace lockstep
