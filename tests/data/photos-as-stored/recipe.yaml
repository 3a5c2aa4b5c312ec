input: raw
output: out
keep: []
steps:
  emb: {use: frames, from: jpg;png, model: model, untrained: true}
  corner: {use: "steps.py:corner", from: jpg;png}
