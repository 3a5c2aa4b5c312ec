# What `make shards` runs for robot actions: synthetic episodes, and a tokenizer that was fitted on them.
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
