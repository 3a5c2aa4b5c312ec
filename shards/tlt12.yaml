# For one split of TLT12 itself, which has no captions:
#   make shards RECIPE=shards/tlt12.yaml INPUT=/data/tlt12/train OUTPUT=/data/tlt12-dino/train
steps:
  dino:
    use: frames
    from: frame_*.jpg
    model: facebook/dinov2-small
    dtype: float16
