"""The `mmproj` file, in which llama.cpp keeps the vision tower of a GGUF model."""
