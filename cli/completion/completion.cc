#include "cli/completion/completion.h"

#include <unistd.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "cli/client.h"
#include "cli/terminal.h"
#include "config/spec_fields.h"

namespace lockstep::cli {
namespace {

// A prompt must not wait longer than this for a coordinator.
constexpr unsigned kCompletionSeconds = 3;

struct Suggestions {
  std::string_view kind = "words";
  // With their descriptions.
  std::vector<std::pair<std::string, std::string>> words;
};

Suggestions SuggestFromCluster(const ClientArguments& client, bool nodes) {
  Suggestions found;
  const absl::StatusOr<Endpoint> endpoint = client.LoadEndpoint();
  if (!endpoint.ok()) return found;
  alarm(kCompletionSeconds);
  const Client coordinator(*endpoint);
  if (nodes) {
    const auto list = coordinator.ListNodes(/*show_absent=*/true);
    if (!list.ok()) return found;
    for (const v1::Node& node : list->nodes())
      found.words.emplace_back(node.name(), SpellEnum(node.state()));
  } else if (const auto list = coordinator.ListJobs({}); list.ok()) {
    for (const v1::Job& job : list->jobs()) {
      found.words.emplace_back(job.id(),
                               SpellEnum(job.state()) + " " + job.name());
    }
  }
  return found;
}

void AddEnumValues(const google::protobuf::EnumDescriptor& type,
                   const std::string& prefix, Suggestions& found) {
  // The first is "unspecified".
  for (int i = 1; i < type.value_count(); ++i)
    found.words.emplace_back(prefix + SpellEnum(*type.value(i)), "");
}

// One level of the job file's keys, or a key's values once it has its '='.
void AddJobKeys(const google::protobuf::Descriptor& message,
                const std::string& prefix, const std::string& typed,
                Suggestions& found) {
  using Field = google::protobuf::FieldDescriptor;
  for (int i = 0; i < message.field_count(); ++i) {
    const Field& field = *message.field(i);
    const bool nests = field.message_type() != nullptr && !field.is_repeated();
    const std::string key = prefix + field.name() + (nests ? "." : "=");
    if (!typed.starts_with(key)) {
      found.words.emplace_back(key, "");
    } else if (nests) {
      if (!HasFreeKeys(field))
        AddJobKeys(*field.message_type(), key, typed, found);
    } else if (field.enum_type() != nullptr) {
      AddEnumValues(*field.enum_type(), key, found);
    } else if (field.type() == Field::TYPE_BOOL) {
      for (const char* value : {"false", "true"})
        found.words.emplace_back(key + value, "");
    }
  }
}

Suggestions SuggestValues(const ArgumentGrammar& argument,
                          const ClientArguments& client,
                          const std::string& typed) {
  const std::string& value = argument.value;
  const auto is_flag = [&](std::string_view flag) {
    return std::ranges::count(argument.flags, flag) > 0;
  };
  Suggestions found;
  if (const size_t open = value.find('{'); open != std::string::npos) {
    const std::string list = value.substr(open + 1, value.find('}') - open - 1);
    for (const auto word : absl::StrSplit(list, ','))
      found.words.emplace_back(word, "");
  } else if (value == "ID" || value == "NODE") {
    found = SuggestFromCluster(client, value == "NODE");
  } else if (value == "KEY=VALUE") {
    AddJobKeys(*v1::JobSpec::descriptor(), "", typed, found);
  } else if (is_flag("--state")) {
    AddEnumValues(*v1::Job::State_descriptor(),
                  typed.substr(0, typed.rfind(',') + 1), found);
  } else if (value.ends_with("DIR") || value == "RUN" ||
             is_flag("--tokenizer")) {
    found.kind = "folders";
  } else if (value.starts_with("FILE") || value.ends_with(".yaml") ||
             is_flag("--chat-template")) {
    found.kind = "files";
  }
  return found;
}

// Null if the command has no such flag, or the flag takes no value.
const ArgumentGrammar* FlagWithValue(const CommandGrammar& command,
                                     const std::string& flag) {
  for (const ArgumentGrammar& argument : command.arguments) {
    if (argument.takes_value && std::ranges::count(argument.flags, flag) > 0)
      return &argument;
  }
  return nullptr;
}

// Null if the command takes no more.
const ArgumentGrammar* Positional(const CommandGrammar& command, int index) {
  for (const ArgumentGrammar& argument : command.arguments) {
    if (argument.flags.empty() && (index-- == 0 || argument.repeats))
      return &argument;
  }
  return nullptr;
}

void NoteConnectionFlag(const std::string& flag, const std::string& value,
                        ClientArguments& client) {
  if (flag == "--coordinator") client.coordinator = value;
  if (flag == "--ca-file") client.ca_file = value;
  if (flag == "--token-file") client.token_file = value;
}

Suggestions Suggest(const CommandGrammar& program, ClientArguments client,
                    const std::vector<std::string>& finished,
                    const std::string& typed) {
  const CommandGrammar* command = &program;
  const ArgumentGrammar* awaited = nullptr;
  int positionals = 0;
  for (const std::string& word : finished) {
    const size_t equals = word.find('=');
    if (awaited != nullptr) {
      NoteConnectionFlag(std::exchange(awaited, nullptr)->flags.front(), word,
                         client);
    } else if (word.starts_with('-') && equals != std::string::npos) {
      NoteConnectionFlag(word.substr(0, equals), word.substr(equals + 1),
                         client);
    } else if (word.starts_with('-')) {
      awaited = FlagWithValue(*command, word);
    } else if (command->commands.empty()) {
      ++positionals;
    } else {
      const auto named =
          std::ranges::find(command->commands, word, &CommandGrammar::name);
      if (named == command->commands.end()) return {};
      command = &*named;
    }
  }
  if (awaited != nullptr) return SuggestValues(*awaited, client, typed);
  Suggestions found;
  if (!typed.starts_with('-')) {
    if (const ArgumentGrammar* next = Positional(*command, positionals))
      return SuggestValues(*next, client, typed);
    for (const CommandGrammar& choice : command->commands)
      found.words.emplace_back(choice.name, choice.summary);
    if (!found.words.empty()) return found;
  }
  for (const ArgumentGrammar& argument : command->arguments) {
    if (!argument.flags.empty())
      found.words.emplace_back(argument.flags.front(), argument.summary);
  }
  return found;
}

// Names come from other users, and must not break the lines of the answer.
std::string AsOneField(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
  return text;
}

}  // namespace

void AnswerCompletion(const CommandGrammar& program, ClientArguments client,
                      std::vector<std::string> words) {
  if (words.empty()) words.emplace_back();
  std::string typed = words.back();
  words.pop_back();
  // "--flag=value" is completed as its two parts.
  std::string flag;
  if (const size_t equals = typed.find('=');
      typed.starts_with("--") && equals != std::string::npos) {
    words.push_back(typed.substr(0, equals));
    flag = typed.substr(0, equals + 1);
    typed.erase(0, equals + 1);
  }
  const Suggestions found = Suggest(program, std::move(client), words, typed);
  std::string answer = fmt::format("{}\n", found.kind);
  for (const auto& [word, description] : found.words) {
    if (word.starts_with(typed) && word == AsOneField(word))
      answer += fmt::format("{}{}\t{}\n", flag, word, AsOneField(description));
  }
  PrintResult(answer);
}

absl::Status PrintCompletionScript(const std::string& shell) {
  const std::map<std::string, std::string_view> scripts = {
#include "completion_scripts.inc"
  };
  PrintResult(scripts.at(shell));
  return absl::OkStatus();
}

}  // namespace lockstep::cli
