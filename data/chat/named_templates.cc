#include "data/chat/named_templates.h"

namespace lockstep {
namespace {

// Each style defines header(role) and footer(role) for kTurns.
constexpr std::string_view kChatMl = R"(
{%- macro header(role) %}{{ '<|im_start|>' + role + '\n' }}{% endmacro %}
{%- macro footer(role) %}{{ '<|im_end|>\n' }}{% endmacro %}
)";

constexpr std::string_view kPlain = R"(
{%- macro header(role) %}{{ role | capitalize + ':\n' }}{% endmacro %}
{%- macro footer(role) %}
  {{- eos_token + '\n' if role == 'assistant' else '\n\n' }}
{%- endmacro %}
)";

constexpr std::string_view kTurns = R"(
{%- if tools %}
  {{- header('system') + 'You can call these tools:' }}
  {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
  {{- footer('system') }}
{%- endif %}
{%- for message in messages %}
  {{- header(message.role) }}
  {%- if message.reasoning_content %}
    {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
  {%- endif %}
  {%- if message.content is string %}
    {{- message.content }}
  {%- elif message.content %}
    {{- message.content | tojson }}
  {%- endif %}
  {%- for entry in message.tool_calls or [] %}
    {%- set call = entry.function or entry %}
    {%- set arguments = call.arguments or {} %}
    {{- '\n' if message.content or not loop.first }}
    {{- '<tool_call>\n{"name": ' + call.name | tojson + ', "arguments": ' }}
    {{- arguments if arguments is string else arguments | tojson }}
    {{- '}\n</tool_call>' }}
  {%- endfor %}
  {{- footer(message.role) }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}
)";

}  // namespace

std::optional<std::string> BuiltInTemplate(std::string_view name) {
  if (name != "chatml" && name != "plain") return std::nullopt;
  // Each part starts with a line break, for the look of it above.
  return std::string((name == "chatml" ? kChatMl : kPlain).substr(1))
      .append(kTurns.substr(1));
}

}  // namespace lockstep
