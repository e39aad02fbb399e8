"""The formats of weight matrices, and quantizing to them."""
