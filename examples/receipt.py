"""Read a receipt into a typed object, show where its date is printed, and say what a person should check.

python examples/receipt.py [PICTURE]
"""

import datetime
import sys
from pathlib import Path

from pydantic import BaseModel

import treadle


class Item(BaseModel):
    name: str
    price: float


class Receipt(BaseModel):
    shop: str
    date: datetime.date
    items: list[Item]
    total: float


picture = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("receipt.jpg")
reply = treadle.extract(picture, schema=Receipt)

receipt = reply.parsed
print(f"{receipt.shop}, {receipt.date}")
for item in receipt.items:
    print(f"{item.name:24}{item.price:8.2f}")
print(f"{'Total':24}{receipt.total:8.2f}")

for source in reply.sources.get("/date", []):
    print(f"The date is printed as {source.text!r} on page {source.page}, at {source.box}")
for field, reason in reply.review.items():
    print(f"Check {field or 'the receipt'}: {reason}")
