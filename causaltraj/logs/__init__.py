"""The tables: their schema, the designs, the store and the readers of users' files."""
