"""What a process of a captured job, or a child of a test, records of itself and of its children.

Every such Python process imports `process.py` as it starts. So that file, and those that it
imports, put off importing torch and whatever only a failure needs.
"""
