"""An agent that looks an order up in a database, asks an MCP server about the stock, and reports in a schema.

pip install "treadle[mcp]"
python examples/agent.py [MODEL]
"""

import sqlite3
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from treadle import LLM, MCP

ORDERS = [(1041, "Ingrid", "KETTLE-2", 3), (1042, "Yusuf", "LAMP-7", 12), (1043, "Keiko", "CHAIR-5", 4)]
WAREHOUSE = MCP([sys.executable, Path(__file__).with_name("agent_warehouse.py")])


class Report(BaseModel):
    customer: str
    units_ordered: int
    units_in_stock: int
    enough_stock: bool


def find_order(order_number: int, database: sqlite3.Connection) -> dict[str, object]:
    """Look up an order's customer, product code and quantity."""
    row = database.execute("SELECT customer, product, units FROM orders WHERE number = ?", [order_number]).fetchone()
    if row is None:
        raise LookupError(f"there is no order {order_number}")
    return dict(zip(("customer", "product_code", "units_ordered"), row, strict=True))


def check_order(llm: LLM, number: int) -> Report:
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE orders (number, customer, product, units)")
        database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", ORDERS)
        steps = llm.run_stream(
            f"Do we have enough stock for order {number}? Find the order, then count the stock of its product.",
            tools=[partial(find_order, database=database), WAREHOUSE],  # the model never sees a bound argument
            schema=Report,
            parallel_tool_calls=False,  # each call needs the result of the one before
            thinking=False,
        )
        with steps:
            for event in steps:
                if event.type == "tool_call":
                    print(f"> {event.call.name}({event.call.arguments})")
                elif event.type == "tool_result":
                    print(f"< {' '.join(str(event.content).split())}")
    for step, usage in enumerate(steps.reply.step_usage, 1):
        print(f"step {step}: {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens came from the cache")
    return steps.reply.parsed


if __name__ == "__main__":
    with LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM3-3B", quantization="int8") as llm:
        print(check_order(llm, 1042))
