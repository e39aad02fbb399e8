"""A LangChain agent on each of three protocols. Prints a JSON line for each run."""

import sys

from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from task import QUESTION, Forecast, weather

url = sys.argv[1]
for streaming in (False, True):
    common = {"model": "m", "api_key": "unused", "streaming": streaming}
    for model, answer in (
        (ChatOpenAI(base_url=f"{url}/v1", **common), Forecast),
        (ChatOpenAI(base_url=f"{url}/v1", use_responses_api=True, **common), ProviderStrategy(Forecast)),
        (ChatAnthropic(base_url=url, **common), ProviderStrategy(Forecast)),
    ):
        agent = create_agent(model, [weather], response_format=answer)
        result = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
        print(result["structured_response"].model_dump_json())
