"""`--adopt-ranks`: running the tests of other harnesses in our ranks."""
