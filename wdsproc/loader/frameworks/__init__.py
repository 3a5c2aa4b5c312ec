"""What keeps the loader right under Lightning, Accelerate and the Hugging Face Trainer."""
