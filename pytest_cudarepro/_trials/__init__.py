"""Running one test for its result, as `bisect`, `export` and the replay of a capture all do."""
