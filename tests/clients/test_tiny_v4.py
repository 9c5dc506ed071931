"""The whole server on the random-weight V4 checkpoint. Every reply is checked against /openapi.json."""

import datetime
import decimal
import json
import re
import urllib.error
import urllib.request
import uuid
from pathlib import Path
from typing import Annotated, Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest

MODEL = Path(__file__).resolve().parents[1] / "data/tiny-v4"
GOLDEN = json.loads((MODEL / "golden/chat.json").read_text())
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

# The oracle's limit on a logit's error in f32.
TOLERANCE = 1e-4

# A random model ends a value only by chance, so the lengths are bounded, but for one free string.
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "unit": {"enum": ["C", "F"]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2},
        "exact": {"type": ["boolean", "null"]},
    },
    "required": ["city", "unit", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
}
FREE_TEXT = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
DSML = 375
QUOTE = 4


class Api:
    def __init__(self, url):
        self.url = url
        self.description = self.fetch("/openapi.json", None)[1]

    def fetch(self, path, body):
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode())
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def check(self, value, holder):
        components = self.description["components"]
        holder = components["responses"][holder["$ref"].split("/")[-1]] if "$ref" in holder else holder
        schema = holder["content"]["application/json"]["schema"] | {"components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    def __call__(self, path, expected=200, **body):
        status, reply = self.fetch(path, body or None)
        assert status == expected, reply
        operation = self.description["paths"][path]["post" if body else "get"]
        self.check(reply, operation["responses"]["200" if status == 200 else "default"])
        if body and status == 200:
            self.check(body, operation["requestBody"])
        return reply


@pytest.fixture(scope="module")
def api(serve):
    with serve("--model-path", MODEL, "--dtype", "float32", "--max-queue-wait", "inf") as url:
        yield Api(url)


def test_chat_equals_the_oracles_greedy_run(api):
    assert api("/v1/tokenize", messages=QUESTION)["tokens"] == GOLDEN["prompt"]
    reply = api("/v1/chat/completions", messages=QUESTION, temperature=0, max_tokens=32, logprobs=True, top_logprobs=2)
    [choice] = reply["choices"]
    assert choice["message"]["content"] == api("/v1/detokenize", tokens=GOLDEN["greedy"])["text"]
    tokens = choice["logprobs"]["content"]
    gaps = [token["logprob"] - token["top_logprobs"][1]["logprob"] for token in tokens]
    assert [token["logprob"] for token in tokens] == pytest.approx(GOLDEN["greedy_logprobs"], abs=TOLERANCE)
    assert gaps == pytest.approx(GOLDEN["greedy_gaps"], abs=TOLERANCE)


def test_generate_continues_and_scores_as_the_oracle_does(api):
    start, given = len(GOLDEN["prompt"]) - 1, GOLDEN["prompt"] + GOLDEN["greedy"][:16]
    request = {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 1}
    reply = api("/generate", input_ids=given, sampling_params={"temperature": 0, "max_new_tokens": 16}, **request)
    first, *entries = reply["meta_info"]["input_token_logprobs"] + reply["meta_info"]["output_token_logprobs"]
    assert first == [None, given[start], None] and [token for _, token, _ in entries] == GOLDEN["greedy"]
    assert [logprob for logprob, _, _ in entries] == pytest.approx(GOLDEN["greedy_logprobs"], abs=TOLERANCE)


def test_echo_scores_a_prompt_without_generating(api):
    prompt = GOLDEN["prompt"] + GOLDEN["greedy"]
    [choice] = api("/v1/completions", prompt=prompt, echo=True, logprobs=1, max_tokens=0)["choices"]
    logprobs = choice["logprobs"]["token_logprobs"]
    assert len(logprobs) == len(prompt) and logprobs[-32:] == pytest.approx(GOLDEN["greedy_logprobs"], abs=TOLERANCE)


def test_forced_tool_calls_are_valid_in_every_dialect(api):
    common = {"seed": 1, "max_tokens": 1000, "parallel_tool_calls": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    chat = api("/v1/chat/completions", messages=QUESTION, tools=tools, tool_choice="required", n=4, **common)
    assert {choice["finish_reason"] for choice in chat["choices"]} == {"tool_calls"}
    calls = [call for choice in chat["choices"] for call in choice["message"]["tool_calls"]]
    arguments = [json.loads(call["function"]["arguments"]) for call in calls]

    tools = [{"name": "weather", "input_schema": SCHEMA, "strict": True}]
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    message = api("/v1/messages", messages=QUESTION, tools=tools, tool_choice=choice, **common)
    assert message["stop_reason"] == "tool_use"
    arguments += [block["input"] for block in message["content"]]

    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
    response = api("/v1/responses", input="Hi", tools=tools, tool_choice="required", **common)
    [item] = response["output"]
    for value in [*arguments, json.loads(item["arguments"])]:
        jsonschema.validate(value, SCHEMA)


def test_a_call_that_opens_by_chance_is_valid_too(api):
    tools = [{"type": "function", "function": {"name": "note", "parameters": FREE_TEXT, "strict": True}}]
    # The first ends a raw string, and the second one that is written as JSON.
    endings = {str(DSML): 5, str(QUOTE): 3}
    request = {"tools": tools, "parallel_tool_calls": False, "logit_bias": endings, "thinking": True}
    choices = api("/v1/chat/completions", messages=QUESTION, seed=1, n=4, max_tokens=1000, **request)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"tool_calls"}
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]), FREE_TEXT)


def test_schemas_regexes_and_grammars_hold(api):
    def answers(**constraint):
        reply = api("/v1/chat/completions", messages=QUESTION, seed=1, n=4, max_tokens=1000, **constraint)
        assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
        return [choice["message"]["content"] for choice in reply["choices"]]

    for answer in answers(response_format={"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}):
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert all(re.fullmatch("[0-9]{3}é|no", answer) for answer in answers(regex=r"\d{3}é|no"))
    for answer in answers(ebnf='root ::= "(" root ")" | [xy]'):
        assert re.fullmatch(r"\(*[xy]\)*", answer) and answer.count("(") == answer.count(")")


class Move(pydantic.BaseModel):
    kind: Literal["move"]
    steps: int = pydantic.Field(ge=-20, lt=20, multiple_of=5)


class Wait(pydantic.BaseModel):
    kind: Literal["wait"]
    until: datetime.date | None


class Plan(pydantic.BaseModel):
    action: Annotated[Move | Wait, pydantic.Field(discriminator="kind")]
    pair: tuple[bool, Annotated[str, pydantic.Field(pattern="^a|b$", max_length=2)]]


class Record(pydantic.BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    took: datetime.timedelta
    price: decimal.Decimal
    link: pydantic.HttpUrl
    plans: list[Plan] = pydantic.Field(min_length=1)
    parent: "Record | None" = pydantic.Field(description="Its own kind.")


def test_the_sdks_strict_schemas_are_accepted_and_hold(api):
    def answers(schema, **limits):
        strict = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}
        return api("/v1/chat/completions", messages=QUESTION, seed=1, response_format=strict, **limits)["choices"]

    from_openai = openai.pydantic_function_tool(Record)["function"]["parameters"]
    for schema in [Record.model_json_schema(), from_openai, anthropic.transform_schema(Record)]:
        assert answers(schema, max_tokens=1)[0]["message"]["content"].startswith("{")

    schema = openai.pydantic_function_tool(Plan)["function"]["parameters"]
    for choice in answers(schema, n=4, max_tokens=1000):
        jsonschema.validate(json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker())


def test_reasoning_ends_at_its_budget_and_the_answer_follows(api):
    thinking = {"type": "enabled", "budget_tokens": 3}
    message = api("/v1/messages", messages=QUESTION, seed=1, max_tokens=9, thinking=thinking, regex="yes")
    assert message["usage"]["output_tokens_details"]["thinking_tokens"] == 3
    assert (message["content"][-1]["text"], message["stop_reason"]) == ("yes", "end_turn")


def test_a_repeated_prompt_is_reported_as_cached_until_its_salt_changes(api):
    def cached(**extra):
        reply = api("/v1/completions", prompt=[7, 8, 9] * 100, max_tokens=1, return_cached_tokens_details=True, **extra)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens_details"]["device"]

    assert [cached(), cached(), cached(cache_salt="other")] == [0, 256, 0]


def test_information_and_errors_are_as_described(api):
    assert api("/model_info")["model_type"] == "deepseek_v4"
    assert api("/v1/models")["data"][0]["max_model_len"] == api("/server_info")["context_length"] == 8192
    assert api("/v1/loads")["loads"][0]["dp_rank"] == api("/get_load")[0]["dp_rank"] == 0
    assert api("/v1/messages/count_tokens", messages=QUESTION)["input_tokens"] == len(GOLDEN["prompt"])
    for path in ["/v1/chat/completions", "/v1/messages", "/v1/responses"]:
        assert "is required" in api(path, 400, model="any")["error"]["message"]
