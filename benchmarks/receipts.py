"""Receipts of invented shops, with their true values, clean or degraded like a poor photo.

python benchmarks/receipts.py examples/receipt.png --seed 0
"""

import argparse
import io
import json
import random
from datetime import date, timedelta
from typing import Any

from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageFont

OWNERS = ["Juniper", "Larkfield", "Old Mill", "Blue Heron", "Copper Kettle", "Northgate", "Willow Bend", "Tansy Lane"]
STOCK = {
    "Grocery": ["Oat milk", "Brown eggs", "Olive oil", "Green tea", "Basmati rice", "Tomatoes", "Cheddar", "Honey"],
    "Bakery": ["Rye loaf", "Croissant", "Lemon tart", "Baguette", "Carrot cake", "Espresso", "Cinnamon bun"],
    "Hardware": ["Wood glue", "Paint brush", "Masking tape", "Sandpaper", "Door hinge", "Light bulb", "Work gloves"],
    "Stationers": ["Notebook", "Blue ink", "Envelopes", "Pencil case", "Stapler", "Sketch pad", "Calendar"],
}
STREETS = ["Orchard Road", "Quay Street", "Foundry Lane", "Market Square", "Station Road"]
WIDTH, MARGIN, LINE = 480, 36, 38


def invent(rng: random.Random) -> dict[str, Any]:
    """The values of one receipt, in the shape of examples/receipt.json."""
    trade = rng.choice(list(STOCK))
    cents = {name: rng.randint(120, 1890) for name in rng.sample(STOCK[trade], rng.randint(2, 4))}
    return {
        "shop": f"{rng.choice(OWNERS)} {trade}",
        "date": (date(2024, 1, 1) + timedelta(days=rng.randrange(730))).isoformat(),
        "items": [{"name": name, "price": price / 100} for name, price in cents.items()],
        "total": sum(cents.values()) / 100,
    }


def draw(receipt: dict[str, Any], rng: random.Random, font: str | None = None) -> Image.Image:
    """Print a receipt, in Pillow's own typeface unless a font file is named."""
    image = Image.new("L", (WIDTH, LINE * (len(receipt["items"]) + 11)), 252)
    pen = ImageDraw.Draw(image)
    top = LINE

    def line(left: str = "", centre: str = "", right: str = "", size: int = 24) -> None:
        nonlocal top
        face = ImageFont.truetype(font, size) if font else ImageFont.load_default(size)
        for text, x, anchor in ((left, MARGIN, "lm"), (centre, WIDTH // 2, "mm"), (right, WIDTH - MARGIN, "rm")):
            pen.text((x, top), text, fill=20, font=face, anchor=anchor)
        top += LINE

    def rule() -> None:
        nonlocal top
        for x in range(MARGIN, WIDTH - MARGIN, 12):
            pen.line((x, top - 6, x + 6, top - 6), fill=90, width=2)
        top += LINE * 2 // 3

    line(centre=receipt["shop"], size=30)
    line(centre=f"{rng.randint(2, 98)} {rng.choice(STREETS)}", size=20)
    rule()
    line(f"Date: {receipt['date']}")
    rule()
    for item in receipt["items"]:
        line(item["name"], right=f"{item['price']:.2f}")
    rule()
    line("TOTAL", right=f"${receipt['total']:.2f}", size=28)
    line("Paid by card", size=20)
    rule()
    line(centre="Thank you, come again!", size=20)
    return image


def degrade(image: Image.Image, severity: float, rng: random.Random) -> Image.Image:
    """Tilt, blur, fade, speckle and compress. At severity 0 all is legible, and at 1 little is."""
    image = image.rotate(rng.uniform(-6, 6) * severity, Image.Resampling.BICUBIC, expand=True, fillcolor=200)
    image = image.filter(ImageFilter.GaussianBlur(4 * severity))
    image = ImageEnhance.Contrast(image).enhance(1 - 0.5 * severity)
    speckle = Image.frombytes("L", image.size, rng.randbytes(image.width * image.height))
    image = ImageChops.blend(image, speckle, 0.2 * severity)
    packed = io.BytesIO()
    image.save(packed, "JPEG", quality=round(90 - 70 * severity))
    return Image.open(packed)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw a receipt and print its true values.")
    parser.add_argument("output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--severity", type=float, default=0, help="from 0 (clean) to 1")
    parser.add_argument("--font", help="a TrueType file")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    receipt = invent(rng)
    image = draw(receipt, rng, args.font)
    (degrade(image, args.severity, rng) if args.severity else image).save(args.output)
    print(json.dumps(receipt))


if __name__ == "__main__":
    main()
