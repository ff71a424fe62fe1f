"""The index behind the staff's lists. All that it holds follows from the logs, so it can be rebuilt.

`follower` reads the logs, `summary` folds their records, `tables` stores the result in a `database`, and
`inbox` answers one member of staff from it.
"""
