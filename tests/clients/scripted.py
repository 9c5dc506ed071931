"""Real clients against a server whose model follows a script.

The Rust tests in src/api/tests/clients.rs start that server and run this file; pytest does not collect it by
itself. A test hides the model's replies in its prompt, so the server needs to know nothing about the test.
"""

import json
import os
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest
from openai.types.responses import FunctionToolParam
from pydantic import BaseModel

URL = os.environ["WEIR_SCRIPTED_URL"]
OPENCODE = Path(__file__).parent / "node_modules/.bin/opencode"

CITY = 'Tromsø "N" 🌊\n2>&1'
ARGUMENTS = {"days": [1, 2], "city": CITY}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}},
    "required": ["city"],
}


def script(*replies):
    return f"Follow script-{json.dumps(replies).encode().hex()} now."


def call(tool, **arguments):
    lines = [f'<｜DSML｜invoke name="{tool}">']
    for name, value in arguments.items():
        flag, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
        lines.append(f'<｜DSML｜parameter name="{name}" string="{flag}">{text}</｜DSML｜parameter>')
    return "\n".join(["\n\n<｜DSML｜tool_calls>", *lines, "</｜DSML｜invoke>", "</｜DSML｜tool_calls>"])


WEATHER = script("Checking." + call("weather", **ARGUMENTS), "Rain.")


@pytest.fixture
def openai_sdk():
    return openai.OpenAI(base_url=f"{URL}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def anthropic_sdk():
    return anthropic.Anthropic(base_url=URL, api_key="none", max_retries=0, _strict_response_validation=True)


def test_openai_sdk_completes_a_chat_tool_loop(openai_sdk):
    messages = [{"role": "user", "content": WEATHER}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    request = {"model": "any", "messages": messages, "tools": tools, "reasoning_effort": "high"}
    with openai_sdk.chat.completions.stream(**request) as stream:
        choice = stream.get_final_completion().choices[0]
    [tool_call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Checking.")
    assert (choice.message.reasoning_content, tool_call.function.parsed_arguments) == ("Let me see.", ARGUMENTS)

    messages += [choice.message, {"role": "tool", "tool_call_id": tool_call.id, "content": "wet"}]
    choice = openai_sdk.chat.completions.create(**request).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("stop", "Rain.")


def test_openai_sdk_parses_structured_output(openai_sdk):
    class Day(BaseModel):
        rain: float

    class Week(BaseModel):
        days: list[Day]

    prompt = script('{"days": [{"rain": 1.5}]}')
    messages = [{"role": "user", "content": prompt}]
    chat = openai_sdk.chat.completions.parse(model="any", messages=messages, response_format=Week)
    response = openai_sdk.responses.parse(model="any", input=prompt, text_format=Week)
    assert chat.choices[0].message.parsed == response.output_parsed == Week(days=[Day(rain=1.5)])


def test_openai_sdk_completes_a_responses_tool_loop(openai_sdk):
    items = [{"role": "user", "content": WEATHER}]
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
    request = {"model": "any", "input": items, "tools": tools, "reasoning": {"effort": "high"}}
    with openai_sdk.responses.stream(**request) as stream:
        response = stream.get_final_response()
    reasoning, _, tool_call = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Let me see.", "Checking.")
    assert json.loads(tool_call.arguments) == ARGUMENTS
    assert openai_sdk.responses.input_tokens.count(**request).input_tokens == response.usage.input_tokens

    items += [*response.output, {"type": "function_call_output", "call_id": tool_call.call_id, "output": "wet"}]
    assert openai_sdk.responses.create(**request).output_text == "Rain."


def test_openai_sdk_continues_retrieves_and_deletes_a_stored_response(openai_sdk: openai.OpenAI) -> None:
    responses = openai_sdk.responses
    tool: FunctionToolParam = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
    with responses.stream(model="any", input=WEATHER, tools=[tool]) as stream:
        first = stream.get_final_response()
    [call_id] = [item.call_id for item in responses.retrieve(first.id).output if item.type == "function_call"]
    second = responses.create(
        model="any",
        tools=[tool],
        previous_response_id=first.id,
        input=[{"type": "function_call_output", "call_id": call_id, "output": "wet"}],
    )
    assert second.output_text == responses.retrieve(second.id).output_text == "Rain."
    responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(second.id)
    with pytest.raises(openai.BadRequestError, match="store: false"):
        responses.create(model="any", previous_response_id=second.id, input="More")


def test_vercel_ai_sdk_holds_two_turns_with_a_tool() -> None:
    prompt = script("Checking." + call("weather", city=CITY), "Rain.")
    command = ["node", str(Path(__file__).with_name("ai_sdk.mjs")), f"{URL}/v1", prompt]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [{"texts": ["Rain.", "Rain."], "inputs": [{"city": CITY}], "references": 3}] * 2


def test_anthropic_sdk_completes_a_tool_loop(anthropic_sdk):
    messages = [{"role": "user", "content": WEATHER}]
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    request = {"model": "any", "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
    with anthropic_sdk.messages.stream(**request, max_tokens=1000) as stream:
        message = stream.get_final_message()
    thinking, text, tool_use = message.content
    assert (thinking.thinking, text.text, tool_use.input) == ("Let me see.", "Checking.", ARGUMENTS)
    assert message.stop_reason == "tool_use"
    counted = anthropic_sdk.messages.count_tokens(**request).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens

    result = {"type": "tool_result", "tool_use_id": tool_use.id, "content": "wet"}
    messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    message = anthropic_sdk.messages.create(**request, max_tokens=1000)
    assert (message.stop_reason, message.content[-1].text) == ("end_turn", "Rain.")


def test_sdks_list_the_model(openai_sdk, anthropic_sdk):
    assert [model.id for sdk in (openai_sdk, anthropic_sdk) for model in sdk.models.list()] == ["tiny", "tiny"]


def test_sdks_raise_their_own_errors(openai_sdk, anthropic_sdk):
    request = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 10}
    with pytest.raises(openai.BadRequestError) as raised:
        openai_sdk.chat.completions.create(**request, top_p=7)
    assert raised.value.param == "top_p"
    with pytest.raises(anthropic.BadRequestError, match="top_p"):
        anthropic_sdk.messages.create(**request, extra_body={"top_p": 7})


@pytest.fixture
def notes(tmp_path):
    """A file in a folder of its own, for an agent to edit."""
    (tmp_path / "work").mkdir()
    (tmp_path / "work/notes.txt").write_text("The weir is low.\n")
    return tmp_path / "work/notes.txt"


def run_agent(notes, command, **variables):
    """Runs an agent beside `notes`, with a home of its own and none of the caller's settings."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(notes.parents[1]), **variables}
    done = subprocess.run(
        command,
        cwd=notes.parent,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0 and "All done." in done.stdout, done.stdout + done.stderr
    assert notes.read_text() == 'The weir is "high" 🌊.\n', done.stdout + done.stderr


def test_opencode_edits_a_file(notes):
    model = {"reasoning": True, "limit": {"context": 200000, "output": 32000}, "options": {"reasoningEffort": "high"}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{URL}/v1"}, "models": {"v4": model}}
    settings = {"provider": {"weir": provider}, "model": "weir/v4", "share": "disabled"}
    (notes.parent / "opencode.json").write_text(json.dumps(settings))
    prompt = script(
        call("read", filePath=str(notes)),
        "Editing." + call("edit", oldString="low", newString='"high" 🌊', filePath=str(notes)),
        "All done.",
    )
    switches = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    offline = {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    run_agent(notes, [OPENCODE, "run", prompt], npm_config_offline="true", **offline)


def install(package):
    """Installs an agent that only the full run needs, and returns the folder with its command."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weir-tests/agents"
    cache.mkdir(parents=True, exist_ok=True)
    options = ["--prefer-offline", "--no-audit", "--no-fund", "--loglevel=error"]
    subprocess.run(["npm", "install", "--prefix", cache, *options, package], check=True)
    return cache / "node_modules/.bin"


def test_claude_code_edits_a_file(notes):
    prompt = script(
        call("Read", file_path=str(notes)),
        "Editing." + call("Edit", old_string="low", new_string='"high" 🌊', file_path=str(notes)),
        "All done.",
    )
    run_agent(
        notes,
        [install("@anthropic-ai/claude-code@2.1.358") / "claude", "--permission-mode", "acceptEdits", "-p", prompt],
        ANTHROPIC_BASE_URL=URL,
        ANTHROPIC_AUTH_TOKEN="none",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )


def test_codex_completes_a_tool_loop(notes):
    home = notes.parents[1] / ".codex"
    home.mkdir()
    (home / "config.toml").write_text(f"""
        model = "v4"
        model_provider = "weir"
        model_context_window = 200000
        model_reasoning_effort = "high"
        check_for_update_on_startup = false
        analytics.enabled = false
        features = {{ plugins = false, apps = false }}
        model_providers.weir = {{ name = "Weir", base_url = "{URL}/v1", wire_api = "responses" }}
    """)
    prompt = script(call("exec_command", cmd="sed -i 's/low/\"high\" 🌊/' notes.txt"), "All done.")
    codex = install("@openai/codex@0.177.3") / "codex"
    run_agent(notes, [codex, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", prompt])
