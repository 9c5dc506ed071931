"""The openai client against a trained mixture of experts, whose weights are cast to Flash's formats."""

import json
import subprocess

import openai
import pytest

from conftest import provided

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "string", "description": "The name of the city"}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": PARAMETERS}}
    for name, description in [
        ("get_population", "Get the number of people who live in a city"),
        ("get_weather", "Get the current weather in a city"),
    ]
]
RENDER = """
import json, sys, transformers
model, messages, tools = json.load(sys.stdin)
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
print(json.dumps(tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]))
"""


@pytest.mark.full_run
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "You are a travel agent's assistant."}]])
def test_granite_starts_a_tool_loop_by_itself_and_answers_from_the_result(cluster, system):
    limits = ("--max-total-tokens", 4096, "--max-queue-wait", "inf")
    up = cluster.start("up", "--model-path", MODEL, "--quantization", "mxfp4", "--port", 0, "--backend", "cpu", *limits)
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)
    messages = [*system, {"role": "user", "content": "What is the weather in Oslo right now?"}]
    oracle = [provided("WEIR_ORACLE_PYTHON"), "-c", RENDER]
    prompt = json.loads(subprocess.check_output(oracle, input=json.dumps([MODEL, messages, TOOLS]), text=True))
    assert up.json("POST", "/tokenize", {"messages": messages, "tools": TOOLS})["tokens"] == prompt
    request = {"model": MODEL, "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 100}

    with client.chat.completions.stream(**request, tool_choice="auto") as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and not choice.message.content, choice
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})

    result = json.dumps({"temperature_celsius": 17, "conditions": "rain"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    choice = client.chat.completions.create(**request).choices[0]
    assert choice.finish_reason == "stop" and "17" in choice.message.content, choice
