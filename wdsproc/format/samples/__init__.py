"""A sample, the selectors that name its fields, and a decoder for each kind of member."""
