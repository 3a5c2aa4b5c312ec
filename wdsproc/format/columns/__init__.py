"""A dataset as a table: the columns that fields give, their types, and SQL over them."""
