"""Writes a typed Python package for the API, which needs only the standard library.

- `package.py`: the files of the package, and how they get into a folder. Start here.
- `models.py` writes the classes for data, and `methods.py` the client with its links, actions and queries.
- `source.py`: users' names and texts as Python source.
- `runtime/`: the part that is the same for every project. It is copied as it is, and so imports nothing of FORGE.
"""
