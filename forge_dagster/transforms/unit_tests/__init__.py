"""Unit tests of transforms, on rows written in YAML. They run the same steps as a build, in a throwaway store."""
