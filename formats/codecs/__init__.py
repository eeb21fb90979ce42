"""A reader, and perhaps a writer, for each format. `table` has a row for each."""
