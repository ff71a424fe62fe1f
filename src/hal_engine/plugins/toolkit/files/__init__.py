"""The tools that work on the files of a user's workspace."""
