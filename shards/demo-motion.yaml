# What `make shards` runs for motion: synthetic clips, and a tiny TAE that was trained on them.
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
