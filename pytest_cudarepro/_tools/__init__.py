"""Programs that a rank runs under, such as compute-sanitizer, and the files that they write."""
