"""A loader that uses every way of choosing samples at once, for the scripts and for the tests that check them."""

import wdsproc


def chosen_loader(dataset, **options):
    first, second = dataset.where("txt != 'sample 4'").split(0.6, 0.4)
    blend = wdsproc.Blend([first, second], [1, 2], epoch_size=31)
    return wdsproc.make_loader(blend, 3, 0, seed=7, same_shape="CAST(__key__ AS INT) % 3", **options)
