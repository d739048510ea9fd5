"""The built-in chat templates."""

# ChatML is saved with every tokenizer, so it also accepts API-style messages: content that is null,
# absent or a list of parts, and arguments as an object or as a JSON string.
_CHATML = r"""{%- macro text_of(content) -%}
    {%- if content is string -%}
        {{- content -}}
    {%- elif content is mapping or content is number -%}
        {{- content | tojson -}}
    {%- elif content -%}
        {%- for part in content -%}
            {{- part if part is string else part.get('text') or '' -}}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}

{%- set tools_join_system = tools and messages and messages[0]['role'] == 'system' -%}
{%- if tools -%}
    {{- '<|im_start|>system\n' -}}
    {%- if tools_join_system -%}
        {{- text_of(messages[0]['content']) + '\n\n' -}}
    {%- endif -%}
    {{- '<tools>\n' -}}
    {%- for tool in tools -%}
        {{- tool | tojson + '\n' -}}
    {%- endfor -%}
    {{- '</tools><|im_end|>\n' -}}
{%- endif -%}

{%- for message in (messages[1:] if tools_join_system else messages) -%}
    {%- set content = text_of(message['content']) -%}
    {{- '<|im_start|>' + message['role'] + '\n' -}}
    {%- if message['role'] == 'assistant' -%}
        {%- generation -%}
            {%- if message['reasoning_content'] -%}
                {{- '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' -}}
            {%- endif -%}
            {{- content -}}
            {%- for call in message['tool_calls'] or [] -%}
                {%- set function = call['function'] or call -%}
                {%- set arguments = function['arguments'] or {} -%}
                {{- '\n' if content or not loop.first else '' -}}
                {{- '<tool_call>\n{"name": ' + function['name'] | tojson + ', "arguments": ' -}}
                {{- arguments if arguments is string else arguments | tojson -}}
                {{- '}\n</tool_call>' -}}
            {%- endfor -%}
            {{- '<|im_end|>' -}}
        {%- endgeneration -%}
    {%- else -%}
        {{- content + '<|im_end|>' -}}
    {%- endif -%}
    {{- '\n' -}}
{%- endfor -%}

{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
{%- endif -%}
"""

_TEKKEN = r"""{{- '<s>' -}}
{%- if tools -%}
    {{- '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' -}}
{%- endif -%}
{%- for message in messages -%}
    {%- set content = message['content'] or '' -%}
    {%- if message['role'] == 'system' -%}
        {{- '[SYSTEM_PROMPT]' + content + '[/SYSTEM_PROMPT]' -}}
    {%- elif message['role'] == 'user' -%}
        {{- '[INST]' + content + '[/INST]' -}}
    {%- elif message['role'] == 'tool' -%}
        {{- '[TOOL_RESULTS]' + content + '[/TOOL_RESULTS]' -}}
    {%- elif message['role'] == 'assistant' -%}
        {%- generation -%}
            {{- content -}}
            {%- if message['tool_calls'] -%}
                {{- '[TOOL_CALLS]' -}}
                {{- message['tool_calls'] | map(attribute='function') | list | tojson -}}
            {%- endif -%}
            {{- '</s>' -}}
        {%- endgeneration -%}
    {%- endif -%}
{%- endfor -%}
"""

_LLAMA3 = r"""{{- '<|begin_of_text|>' -}}
{%- for message in messages -%}
    {%- set turn = (message['content'] or '') | trim + '<|eot_id|>' -%}
    {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\n\n' -}}
    {%- if message['role'] == 'assistant' -%}
        {%- generation -%}{{- turn -}}{%- endgeneration -%}
    {%- else -%}
        {{- turn -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' -}}
{%- endif -%}
"""

_HH = r"""{%- for message in messages -%}
    {%- set content = message['content'] or '' -%}
    {%- if message['role'] == 'system' -%}
        {{- content if loop.first else '\n\n' + content -}}
    {%- elif message['role'] == 'user' -%}
        {{- '\n\nHuman: ' + content -}}
    {%- elif message['role'] == 'assistant' -%}
        {{- '\n\nAssistant:' -}}
        {%- generation -%}{{- ' ' + content -}}{%- endgeneration -%}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '\n\nAssistant:' -}}
{%- endif -%}
"""

BUILT_IN_TEMPLATES: dict[str, str] = {
    "chatml": _CHATML,
    "tekken": _TEKKEN,
    "tekken-spaced": _TEKKEN.replace("'[INST]'", "'[INST] '").replace("'[/INST]'", "' [/INST]'"),
    "llama3": _LLAMA3,
    "hh": _HH,
}
