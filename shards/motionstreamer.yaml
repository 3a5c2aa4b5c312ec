# This recipe makes MotionStreamer's t2m_272 training data with its published autoencoder. It has not been run
# on those weights. Put the dataset into shards/humanml3d_272, and run:
#   .venv/bin/wdsproc pack motion shards/humanml3d_272 shards/t2m-raw
#   make shards RECIPE=shards/motionstreamer.yaml
#
# For t2m_babel_272, pack babel_272_stream too, and use Causal_TAE_t2m_babel/net_last.pth with the
# statistics in babel_272/t2m_babel_mean_std. Always use the statistics that the checkpoint was trained
# with, whichever clips you encode.
input: t2m-raw
output: t2m
splits: [train]
steps:
  tae:
    use: motion
    from: motion.npy
    checkpoint: hf://lxxiao/MotionStreamer/Causal_TAE/net_last.pth
    mean: humanml3d_272/mean_std/Mean.npy
    std: humanml3d_272/mean_std/Std.npy
    latent: sample
  t5:
    use: text
    from: captions.json:[].caption
    # MotionStreamer's own text-to-motion weights were trained with sentence-t5-xxl. To use or
    # fine-tune them, write xxl here: both models' embeddings are 768 wide, so the wrong one gives no error.
    model: sentence-transformers/sentence-t5-xl
