"""What a step does after its forward pass: sort its rows, score known tokens, and sample new ones."""
