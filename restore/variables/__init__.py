"""Variables: their names, the store that holds their values, and the registry that finds them."""
