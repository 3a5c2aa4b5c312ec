# What `make shards` runs first for demonstrations. `wdsproc goal` then reads these embeddings.
input: raw/demos
output: demos-embedded
steps:
  dino:
    use: frames
    from: frame_*.png
    model: facebook/dinov2-small
    size: 126
