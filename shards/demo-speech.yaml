# What `make shards DEMO=speech` runs: synthetic voices, cut into clips, with Whisper's features and Mimi's codes.
input: raw/recordings
output: speech
steps:
  clip: {use: clips, from: wav;flac;mp3, length: 4, min_length: 1}
  whisper: {use: audio, from: clip.flac, model: openai/whisper-tiny}
  codes: {use: audio, from: clip.flac, model: kyutai/mimi, codebooks: 8}
