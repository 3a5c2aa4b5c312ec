# What `make shards` runs: synthetic sequences in raw/ become train/ and val/.
input: raw
output: .
splits: [train, val]
steps:
  dino:
    use: frames
    from: frame_*.jpg
    model: facebook/dinov2-small
  t5:
    use: text
    from: caption.txt
    model: sentence-transformers/sentence-t5-base
