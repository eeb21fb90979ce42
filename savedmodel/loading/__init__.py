"""Loads SavedModels in three steps, each of which may be used alone.

1. `files.list_model` and `files.read_files` give the graph and the assets, as `ModelFiles`.
2. `parse.parse` makes a `ParsedModel` of those bytes, and `request.request_items` its restore request.
3. `binding.bind` makes a `Module` of that model and any futures, whoever fills them.
"""
