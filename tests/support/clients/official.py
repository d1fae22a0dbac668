"""The makers' own Python clients, each in a process that has only what `gpunode env` printed."""

import shlex
import sys

from tests.support import assets
from tests.support.machines.visitors import QUESTION

_BEFORE = f"""
import os
model, messages = os.environ["OPENAI_MODEL"], [{{"role": "user", "content": {QUESTION!r}}}]
"""
_PROGRAMS = {
    "openai": """
import openai
client = openai.OpenAI(max_retries=0)
assert client.models.retrieve(model).id.startswith(model)
for chunk in client.chat.completions.create(
    model=model, messages=messages, max_tokens=10, temperature=0, stream=True
):
    print(chunk.choices[0].delta.content or "")
""",
    "anthropic": """
import anthropic
with anthropic.Anthropic(max_retries=0).messages.stream(
    model=model, messages=messages, max_tokens=10, extra_body={"temperature": 0}
) as stream:
    print(*stream.text_stream, sep="\\n")
    assert stream.get_final_message().stop_reason
""",
    "ollama": """
import ollama
assert model in [entry.model.removesuffix(":latest") for entry in ollama.list().models]
assert ollama.show(model).capabilities and ollama.ps().models
options = {"temperature": 0, "num_predict": 10}
for part in ollama.chat(model, messages, options=options, stream=True):
    print(part.message.content)
""",
}


def streamed_answer(client, exports):
    """`exports` is the text for a shell."""
    command = shlex.join([sys.executable, "-I", "-c", _BEFORE + _PROGRAMS[client]])
    parts = assets.run("/bin/sh", "-ec", f"{exports}\nexec {command}", env={}).splitlines()
    assert len(list(filter(None, parts))) > 1, parts
    return "".join(parts)
