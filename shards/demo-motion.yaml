# `make shards` runs this recipe. It encodes synthetic motion clips with a tiny autoencoder that was trained on
# them, and their captions with T5. See docs/motion.md.
input: raw/motion/train
output: motion
steps:
  tae:
    use: motion
    from: motion.npy
    checkpoint: raw/motion-files/tiny_tae.pth
    mean: raw/motion-files/mean_std/Mean.npy
    std: raw/motion-files/mean_std/Std.npy
    latent: sample
  t5:
    use: text
    from: captions.json:[].caption
    model: sentence-transformers/sentence-t5-base
