// Requests to start from.

const closed = (properties) => ({
  type: "object", properties, required: Object.keys(properties), additionalProperties: false,
});
const STRING = { type: "string" };
const NUMBER = { type: "number" };

const EXAMPLES = {
  "Support ticket": {
    message: "Hi, this is Dana Okafor. I was charged twice for order 48213, and I need the 59.90 back before Friday.",
    schema: closed({
      customer: STRING, order: { type: "integer" }, amount: NUMBER, topic: { enum: ["billing", "delivery", "other"] },
    }),
  },
  "Receipt": {
    schema: closed({
      shop: STRING, date: STRING, items: { type: "array", items: closed({ name: STRING, price: NUMBER }) }, total: NUMBER,
    }),
    file: drawReceipt,
  },
  "Tool call": {
    message: "What is the weather in Lisbon, in celsius?",
    tools: [{
      name: "get_weather",
      description: "The current weather in a city.",
      parameters: closed({ city: STRING, unit: { enum: ["celsius", "fahrenheit"] } }),
    }],
  },
  "Blank": {},
};

async function drawReceipt() {
  const canvas = new OffscreenCanvas(420, 440);
  const pen = canvas.getContext("2d");
  const write = (text, x, y, align, font = "24px sans-serif") => {
    Object.assign(pen, { font, textAlign: align, fillStyle: "#111" }).fillText(text, x, y);
  };
  pen.fillStyle = "#fff";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  write("Harbour Bakery", 210, 66, "center", "bold 32px sans-serif");
  write("2025-03-14", 210, 108, "center");
  const lines = [["Rye loaf", "4.20", 190], ["Croissant", "2.10", 235], ["Coffee", "3.40", 280], ["Total", "9.70", 370]];
  for (const [name, price, y] of lines) {
    write(name, 40, y, "left");
    write(price, 380, y, "right");
  }
  pen.fillRect(40, 316, 340, 2);
  return new File([await canvas.convertToBlob()], "receipt.png", { type: "image/png" });
}
