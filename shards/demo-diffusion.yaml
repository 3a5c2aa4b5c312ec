# What `make shards DEMO=diffusion` runs: drawn pictures of mixed sizes, and a tiny pipeline in SDXL's layout.
input: raw/pictures
output: diffusion
steps:
  vae: {use: vae, from: jpg, model: raw/tiny-sdxl, buckets: 96, bucket_step: 16}
  prompt: {use: prompt, from: txt, model: raw/tiny-sdxl}
