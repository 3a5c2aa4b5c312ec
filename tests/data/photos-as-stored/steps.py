def corner(batch):
    return [[*pixels.shape[:2], *pixels[0, 0].tolist()] for pixels in batch]
