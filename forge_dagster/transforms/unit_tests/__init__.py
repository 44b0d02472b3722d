"""Unit tests of transforms, on rows written in NAME.yaml. They run the same steps as a build, in a throwaway store.

Start with `runner`. It loads the rows (`rows`), forbids side effects (`guard`), compares the result (`compare`), and
checks that incremental builds give the same (`replay`). `results` is what it returns.
"""
