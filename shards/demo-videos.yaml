# `make shards` runs this recipe. It embeds each frame of the drawn demonstrations, and `wdsproc goal` then
# computes their goal from these embeddings. See docs/video.md.
input: raw/demos
output: demos-embedded
steps:
  dino:
    use: frames
    from: frame_*.png
    model: facebook/dinov2-small
    size: 126
