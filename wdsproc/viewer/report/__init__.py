"""`wdsproc inspect --html`: one page that needs no network."""
