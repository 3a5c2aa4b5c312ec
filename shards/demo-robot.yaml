# `make shards` runs this recipe. It tokenises the actions of synthetic episodes with a tokenizer that was fitted
# on them, and embeds each task's description. See docs/robot.md.
input: raw/robot
output: robot
steps:
  fast:
    use: actions
    from: action.npy
    tokenizer: robot-tokenizer
    max_tokens: 64
  t5:
    use: text
    from: task.txt
    model: sentence-transformers/sentence-t5-base
