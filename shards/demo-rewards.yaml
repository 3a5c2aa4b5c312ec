# What `make shards` runs for demonstrations once their goal is known.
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
