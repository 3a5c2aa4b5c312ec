input: raw
output: out
steps:
  twice: {use: "steps.py:sieve", from: [action.npy, __key__]}
  fast: {use: actions, from: action.npy, tokenizer: tokenizer, max_tokens: 12}
  reward: {use: reward, from: action.npy, goal: goal}
