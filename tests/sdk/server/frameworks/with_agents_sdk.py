"""An agent of the OpenAI Agents SDK, on each of its two protocols. Prints a JSON line for each run."""

import asyncio
import sys

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from task import QUESTION, Forecast, weather


async def main(url):
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="unused")
    for kind in (OpenAIResponsesModel, OpenAIChatCompletionsModel):
        agent = Agent("forecaster", tools=[function_tool(weather)], model=kind("m", client), output_type=Forecast)
        print((await Runner.run(agent, QUESTION)).final_output.model_dump_json())
        streamed = Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        print(streamed.final_output.model_dump_json())


asyncio.run(main(sys.argv[1]))
