"""Step `frames`: an image, a sequence of frames or a video to embeddings."""
