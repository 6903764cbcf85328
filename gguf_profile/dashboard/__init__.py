"""The live page, in the scheduler."""
