# `make shards` runs this recipe after demo-videos.yaml and `wdsproc goal`. It gives each frame of the
# demonstrations a reward, and finds its nearest frames in the other videos. See docs/video.md.
input: demos-embedded
output: demos
steps:
  reward:
    use: reward
    from: dino.npy
    goal: demos-goal
  nearest:
    use: neighbors
    from: dino.npy
    reference: demos-embedded
