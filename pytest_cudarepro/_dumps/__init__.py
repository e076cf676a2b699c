"""From the files that torch's flight recorder has dumped to the rank that the others wait for."""
