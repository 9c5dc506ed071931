"""The openai client against a real pretrained model, which has a Jinja template."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def client(serve):
    with serve("--model-path", MODEL, "--max-total-tokens", "2048", "--max-queue-wait", "inf") as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def test_a_streamed_answer_names_paris_and_ends_by_itself(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    request = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 64}
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert "Paris" in "".join(pieces) and len(pieces) > 3
    assert chunks[-1].choices[0].finish_reason == "stop"
    # The template's default system prompt is in the count, and the end-of-text token has no piece.
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (37, len(pieces) + 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completion_ends_at_its_stop_string(client):
    reply = client.completions.create(model=MODEL, prompt="1, 2, 3, 4,", temperature=0, stop=", 7")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 5, 6", "stop")


def test_a_regex_constrains_the_answer(client):
    constraint = {"regex": "(Paris|Rome), 1[0-9]"}
    reply = client.chat.completions.create(model=MODEL, messages=QUESTION, temperature=0, extra_body=constraint)
    assert reply.choices[0].message.content[:-1] == "Paris, 1"


class Forecast(BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Paris"]
    metric: bool


def test_a_model_without_a_call_format_makes_a_forced_call_and_answers_from_its_result(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    request = {"model": MODEL, "messages": messages, "tools": [openai.pydantic_function_tool(Forecast)], "temperature": 0}
    named = {"type": "function", "function": {"name": "Forecast"}}
    with client.chat.completions.stream(**request, tool_choice=named) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Oslo")

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees and rain"}]
    message = client.chat.completions.create(**request, max_tokens=16).choices[0].message
    assert "Oslo" in message.content and not message.tool_calls
