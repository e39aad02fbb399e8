"""A pydantic-ai agent on each of three protocols, answering by a tool or natively. Prints a JSON line for each run."""

import asyncio
import sys

from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from task import QUESTION, Forecast, weather


async def main(url):
    openai = OpenAIProvider(base_url=f"{url}/v1", api_key="unused")
    anthropic = AnthropicProvider(base_url=url, api_key="unused")
    for model, output in (
        (OpenAIChatModel("m", provider=openai), Forecast),
        (OpenAIResponsesModel("m", provider=openai), NativeOutput(Forecast)),
        (AnthropicModel("m", provider=anthropic), Forecast),
    ):
        agent = Agent(model, tools=[weather], output_type=output)
        print((await agent.run(QUESTION)).output.model_dump_json())
        async with agent.run_stream(QUESTION) as streamed:
            print((await streamed.get_output()).model_dump_json())


asyncio.run(main(sys.argv[1]))
