"""Read a receipt into a typed object, and say which field a person should check first.

python examples/receipt.py [PICTURE]
"""

import sys
from pathlib import Path

from pydantic import BaseModel

from treadle import LLM, Image


class Item(BaseModel):
    name: str
    price: float


class Receipt(BaseModel):
    shop: str
    date: str
    items: list[Item]
    total: float


picture = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("receipt.png")

with LLM("HuggingFaceTB/SmolVLM-500M-Instruct", quantization="int8") as llm:
    reply = llm.chat([Image(picture), "Read this receipt."], schema=Receipt)

receipt = reply.parsed
print(f"{receipt.shop}, {receipt.date}")
for item in receipt.items:
    print(f"{item.name:24}{item.price:8.2f}")
print(f"{'Total':24}{receipt.total:8.2f}")

field, confidence = min(reply.confidence.items(), key=lambda pair: pair[1])
print(f"Least certain: {field} ({confidence:.0%})")
