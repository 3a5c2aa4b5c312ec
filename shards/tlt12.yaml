# This recipe embeds the frames of the TLT12 dataset, which has no captions. Run it on one split at a time:
#   make shards RECIPE=shards/tlt12.yaml INPUT=/data/tlt12/train OUTPUT=/data/tlt12-dino/train
steps:
  dino:
    use: frames
    from: frame_*.jpg
    model: facebook/dinov2-small
    dtype: float16
