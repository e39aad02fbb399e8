"""What each framework's agent is given."""

from pydantic import BaseModel

QUESTION = "What is the weather in Oslo?"


class Forecast(BaseModel):
    """The answer."""

    summary: str


def weather(city: str) -> str:
    """Look up the weather in a city."""
    return f"Sleet in {city}"
