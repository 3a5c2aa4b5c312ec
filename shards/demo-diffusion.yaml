# `make shards DEMO=diffusion` runs this recipe. It encodes drawn pictures of mixed sizes, and their captions,
# with a tiny pipeline in SDXL's layout. See docs/diffusion.md.
input: raw/pictures
output: diffusion
steps:
  vae: {use: vae, from: jpg, model: raw/tiny-sdxl, buckets: 96, bucket_step: 16}
  prompt: {use: prompt, from: txt, model: raw/tiny-sdxl}
