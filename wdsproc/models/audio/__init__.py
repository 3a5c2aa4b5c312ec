"""Models of sound: speech encoders and codecs."""
