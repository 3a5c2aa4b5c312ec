# `make shards DEMO=speech` runs this recipe. It cuts recordings of synthetic voices into clips, and stores
# Whisper's features and Mimi's codes for each clip. See docs/audio.md and docs/clips.md.
input: raw/recordings
output: speech
steps:
  clip: {use: clips, from: wav;flac;mp3, length: 4, min_length: 1}
  whisper: {use: audio, from: clip.flac, model: openai/whisper-tiny}
  codes: {use: audio, from: clip.flac, model: kyutai/mimi, codebooks: 8}
