def twice(batch):
    return [2 * rows for rows in batch]


def sieve(batch, keys):
    factors = (float("nan") if key == "6" else 2 for key in keys)
    return [None if key == "3" else rows * by for rows, key, by in zip(batch, keys, factors, strict=True)]
