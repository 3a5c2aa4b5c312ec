# `make shards` runs this recipe. It embeds the frames and captions of the synthetic sequences in raw/, and
# writes the folders train/ and val/ beside this file.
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
