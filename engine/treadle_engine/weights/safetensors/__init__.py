"""Checkpoints in safetensors files, plain or quantized."""
